"""Compare two precisions of a net, or a net and recorded arrays, blob by blob.

It shows where they first part, and then exits with status 1. Arrays are in .npz files, under the names of their blobs.

examples:
  caffelite compare -model train_test.prototxt -weights net.caffemodel -precision bf16
  caffelite compare -model deploy.prototxt -weights net.caffemodel -against device.npz
"""

import zlib
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from caffelite import rng
from caffelite.cli.flags import Parser, add_precision_flags, add_state_flags, precision_options, warn_if_untrained
from caffelite.errors import CaffeError, FileError, FormatError, warn
from caffelite.files import describe, reading
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.precision import PRECISIONS
from caffelite.testing import Difference, compare, tolerance_for
from caffelite.text import printable


def configure(parser: Parser) -> None:
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel", type=Path)
    add_precision_flags(parser)
    parser.flag("against", "NAME|FILE", "another precision, or recorded arrays (default: f32, or f64 for f32)")
    parser.flag("inputs", "FILE", "arrays for the inputs (default: the recorded ones, a batch, or noise)", type=Path)
    parser.flag("tolerance", "X", "the allowed error, as a share of a blob's largest value", type=_fraction)
    parser.flag(
        "mismatches", "X", "the fraction of a blob's elements that may be further off", type=_fraction, default=0
    )
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    def build(precision: str) -> Net:
        rng.set_random_seed(0)  # so that both nets' fillers and random layers agree
        options = precision_options(Namespace(precision=precision, scales=flags.scales), *filter(None, [flags.weights]))
        return Net(flags.model, TEST, flags.level, flags.stage, flags.weights, **options)

    net, inputs = build(flags.precision), _read_arrays(flags.inputs) if flags.inputs else {}
    warn_if_untrained(net, flags)
    against = flags.against or ("f64" if flags.precision == "f32" else "f32")
    if against.lower() not in PRECISIONS and not Path(against).exists():
        raise FileError(f"-against {describe(against)} is neither a precision ({', '.join(PRECISIONS)}) nor a file")
    expected = build(against.lower()) if against.lower() in PRECISIONS else _read_arrays(Path(against))
    if isinstance(expected, Net) and (unset := [name for name in net.inputs if name not in inputs]):
        warn(f"No -inputs are given for {unset}, so they hold noise from 0 to 1.")
        inputs |= {name: np.random.default_rng(0).random(net.blobs[name].shape, np.float32) for name in unset}

    tolerance = replace(tolerance_for(flags.precision, against.lower()), mismatches=flags.mismatches)
    if flags.tolerance is not None:
        tolerance = replace(tolerance, of_peak=flags.tolerance)
    differences = compare(net, expected, inputs, tolerance)
    _print_table(net, differences)
    for name, found in differences.items():
        if found.complaint:
            print(printable(f"Blob '{name}'"), found.complaint)
            raise CaffeError(printable(f"{flags.precision} and {against} first part at blob '{name}'"))
    print(
        printable(f"{flags.precision} agrees with {against} in all {len(differences)} blobs (tolerance: {tolerance}).")
    )


def _print_table(net: Net, differences: Mapping[str, Difference]) -> None:
    writers = {top: layer for layer, tops in net.top_names.items() for top in tops}
    rows = [("Blob", "Layer", "Largest", "RMS", "Mismatches")]
    for name, found in differences.items():
        wrong = f"{found.wrong} of {net.blobs[name].count}" * bool(found.wrong)
        rows.append((printable(name), printable(writers[name]), f"{found.largest:.1e}", f"{found.rms:.1e}", wrong))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _read_arrays(path: Path) -> dict[str, ArrayLike]:
    with reading(path) as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                return {name: np.asarray(arrays[name]).astype(np.float64, casting="same_kind") for name in arrays}
        except (BadZipFile, EOFError, TypeError, ValueError, zlib.error) as error:
            raise FormatError(f"{path} is not a .npz file of numbers, as np.savez writes them: {error}") from error


def _fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1, not '{text}'")
    return float(text)
