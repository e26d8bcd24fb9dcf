"""Compare a net, blob by blob, with itself in another precision, another net, an ONNX model or recorded arrays.

It shows where they first part, and then exits with status 1. Blobs are matched by name. Arrays are in .npz files, under
the names of their blobs. IMAGES are prepared as by `caffelite predict`, and make one batch.

examples:
  caffelite compare -model train_test.prototxt -weights net.caffemodel -precision bf16
  caffelite compare cat.jpg -model net.prototxt -weights net.caffemodel -precision int8 -cosine 0.99
  caffelite compare -model net.prototxt -weights net.caffemodel -against folded.prototxt
  caffelite compare -model net.prototxt -weights net.caffemodel -against original.onnx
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
from caffelite.cli.preprocessing import add_image_flags, choose_preprocessing
from caffelite.errors import CaffeError, DefinitionError, FileError, FormatError, warn
from caffelite.extras import require
from caffelite.files import describe, reading
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.batches import joined
from caffelite.net.precision import PRECISIONS
from caffelite.testing import Difference, compare, tolerance_for
from caffelite.testing.nets import Arrays, Reference
from caffelite.text import printable
from caffelite.tools.inference import prepare
from caffelite.tools.inputs import list_inputs

_NET_SUFFIXES = ".prototxt", ".pbtxt", ".txt", ".pt", ".proto"


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", nargs="*", type=Path, help="images for the net's first input")
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel", type=Path)
    add_precision_flags(parser)
    purpose = "another precision, or a .prototxt, .onnx or .npz file (default: f32, or f64 for f32)"
    parser.flag("against", "NAME|FILE", purpose)
    purpose = "that prototxt's weights (default: the caffemodel of its name, or else -weights)"
    parser.flag("against_weights", "FILE", purpose, type=Path)
    parser.flag("inputs", "FILE", "arrays for the inputs (default: the recorded ones, a batch, or noise)", type=Path)
    parser.flag("tolerance", "X", "the allowed error, as a share of a blob's largest value", type=_fraction)
    parser.flag(
        "mismatches", "X", "the fraction of a blob's elements that may be further off", type=_fraction, default=0
    )
    parser.flag("cosine", "X", "judge each blob by this least cosine similarity instead", type=_fraction)
    add_image_flags(parser)
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    if flags.cosine is not None and (flags.tolerance is not None or flags.mismatches):
        raise DefinitionError("-cosine takes the place of -tolerance and -mismatches, so give it alone")
    net = _build(flags, flags.model, flags.weights, flags.precision)
    warn_if_untrained(net, flags)
    against = flags.against or ("f64" if flags.precision == "f32" else "f32")
    expected = _expected(flags, against)
    tolerance = replace(tolerance_for(flags.precision, against.lower()), mismatches=flags.mismatches)
    if flags.tolerance is not None:
        tolerance = replace(tolerance, of_peak=flags.tolerance)
    differences = compare(net, expected, _inputs(flags, net, expected), tolerance)
    _print_table(net, differences, shows_mismatches=flags.cosine is None)

    subject = flags.precision if against.lower() in PRECISIONS else f"{flags.model} in {flags.precision}"
    for name, found in differences.items():
        if complaint := _complaint(found, flags.cosine):
            print(printable(f"Blob '{name}'"), complaint)
            raise CaffeError(printable(f"{subject} and {against} first part at blob '{name}'"))
    rule = f"tolerance: {tolerance}" if flags.cosine is None else f"cosine: at least {flags.cosine:g}"
    print(printable(f"{subject} agrees with {against} in all {len(differences)} blobs ({rule})."))


def _build(flags: Namespace, model: Path, weights: Path | None, precision: str) -> Net:
    rng.set_random_seed(0)  # so that both nets' fillers and random layers agree
    options = precision_options(Namespace(precision=precision, scales=flags.scales), *filter(None, [weights]))
    return Net(model, TEST, flags.level, flags.stage, weights, **options)


def _expected(flags: Namespace, against: str) -> Net | Reference | Arrays:
    path = Path(against)
    if against.lower() in PRECISIONS:
        return _build(flags, flags.model, flags.against_weights or flags.weights, against.lower())
    if not path.exists():
        raise FileError(f"-against {describe(against)} is neither a precision ({', '.join(PRECISIONS)}) nor a file")
    if flags.against_weights or path.suffix.lower() in _NET_SUFFIXES:
        beside = path.with_suffix(".caffemodel")
        weights = flags.against_weights or (beside if beside.is_file() else flags.weights)
        if weights and not flags.against_weights:
            print(printable(f"{path} gets the weights in {weights}"))
        return _build(flags, path, weights, "f32")
    if path.suffix.lower() == ".onnx":
        require("onnx", "onnx")
        from caffelite.formats.onnx.reference import OnnxReference

        return OnnxReference(path)
    return _read_arrays(path)


def _inputs(flags: Namespace, net: Net, expected: Net | Reference | Arrays) -> Arrays:
    """What the user gives, and noise for the inputs that nothing else fills."""
    inputs = _read_arrays(flags.inputs) if flags.inputs else {}
    if flags.images:
        images = prepare(list_inputs(flags.images, flags.ext), choose_preprocessing(flags, net))
        inputs |= joined([{net.inputs[0]: image.inputs} for image in images])
    has_data = isinstance(expected, Mapping) or (isinstance(expected, Net) and not expected.inputs)
    if not has_data and (unset := [name for name in net.inputs if name not in inputs]):
        warn(f"No -inputs are given for {unset}, so they hold noise from 0 to 1.")
        inputs |= {name: np.random.default_rng(0).random(net.blobs[name].shape, np.float32) for name in unset}
    return inputs


def _complaint(found: Difference, least_cosine: float | None) -> str:
    if least_cosine is None or np.isnan(found.cosine):  # another shape, or values that are not finite
        return found.complaint
    return f"has a cosine of {found.cosine:.6f}, below {least_cosine:g}" * (found.cosine < least_cosine)


def _print_table(net: Net, differences: Mapping[str, Difference], shows_mismatches: bool) -> None:
    writers = {top: layer for layer, tops in net.top_names.items() for top in tops}
    rows = [("Blob", "Layer", "Largest", "RMS", "Cosine", "Mismatches" * shows_mismatches)]
    for name, found in differences.items():
        blob = name if found.counterpart == name else f"{name} = {found.counterpart}"
        figures = f"{found.largest:.1e}", f"{found.rms:.1e}", f"{found.cosine:.6f}"
        wrong = f"{found.wrong} of {net.blobs[name].count}" if found.wrong and shows_mismatches else ""
        rows.append((printable(blob), printable(writers[name]), *figures, wrong))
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
