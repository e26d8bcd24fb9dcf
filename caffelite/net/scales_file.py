"""Scales as a TOML file, which people read and edit."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caffelite.errors import FileError, FormatError, blaming, did_you_mean
from caffelite.files import StrPath, as_path, describe, write_bytes
from caffelite.net.precision import INTEGERS, Scales
from caffelite.text import read_lines

VERSION = 1
_SWITCHES = "powers_of_two", "asymmetric", "error_diffusion", "round_products"
"""Each is false in a file that leaves it out."""
_KEYS = {
    "version": (int, "a whole number"),
    **dict.fromkeys(_SWITCHES, (bool, "true or false")),
    "in_float": (list, "a list of layers' names"),
    "ranges": (dict, "a table"),
    "extremes": (dict, "a table"),
    "weights": (dict, "a table"),
}
_LARGEST = 3.4e38


def beside(weights: StrPath) -> Path:
    """Where a caffemodel's scales are by default."""
    path = as_path(weights)
    return path.parent / f"{path.stem}.scales.toml"


def default_scales(precision: str, *weights: StrPath | bytes | None) -> Path | None:
    """The file beside the first caffemodel that is a file, if the precision needs scales."""
    paths = [beside(source) for source in weights if isinstance(source, str | os.PathLike)]
    return paths[0] if paths and precision in INTEGERS else None


def write_scales(path: StrPath, scales: Scales) -> None:
    lines = [
        "# Scales for caffelite's int8 and int16 precisions, from `caffelite quantize`.",
        f"version = {VERSION}",
        *(f"{switch} = {str(getattr(scales, switch)).lower()}" for switch in _SWITCHES),
        f"in_float = [{', '.join(map(_quoted, scales.in_float))}]",
        "\n# The least and the greatest value that each blob can hold. Others saturate.\n[ranges]",
        *_range_lines(scales.ranges),
        "\n# What int16 takes in place of the ranges that were narrowed for int8.\n[extremes]",
        *_range_lines(scales.extremes),
        "\n# A checksum of the weights that each layer had.\n[weights]",
        *(f"{_quoted(name)} = {_quoted(checksum)}" for name, checksum in scales.weights.items()),
    ]
    write_bytes(path, "\n".join([*lines, ""]).encode())


def read_scales(path: StrPath) -> Scales:
    import tomllib

    if not Path(path).exists():
        raise FileError(f"There are no scales at {describe(path)}. Run `caffelite quantize` on this net to make them.")
    text = "\n".join(read_lines(path))
    with blaming(os.fspath(path)):
        try:
            table = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"this is not a file of scales in TOML: {error}") from None
        _check_keys(table)
        ranges, extremes = (
            {name: _range(name, value) for name, value in table.get(key, {}).items()} for key in ("ranges", "extremes")
        )
    in_float = tuple(map(str, table.get("in_float", ())))
    switches = {switch: table.get(switch, False) for switch in _SWITCHES}
    weights = table.get("weights", {})
    return Scales(ranges, in_float=in_float, weights=weights, origin=os.fspath(path), extremes=extremes, **switches)


def _range_lines(ranges: Mapping[str, tuple[float, float]]) -> list[str]:
    return [f"{_quoted(name)} = [{low:.9g}, {high:.9g}]" for name, (low, high) in ranges.items()]


def _check_keys(table: dict[str, Any]) -> None:
    if table.get("version") != VERSION:
        raise FormatError(f"it must start with `version = {VERSION}`. Run `caffelite quantize` to make it again.")
    for key, value in table.items():
        if key not in _KEYS:
            raise FormatError(f"unknown key '{key}'.{did_you_mean(key, _KEYS)}")
        if type(value) is not _KEYS[key][0]:
            raise FormatError(f"{key} must be {_KEYS[key][1]}, not {value!r}")
    for name, checksum in table.get("weights", {}).items():
        if not isinstance(checksum, str):
            raise FormatError(f"'{name}' is under [weights], but is no checksum: settings go above [ranges]")


def _range(name: str, value: object) -> tuple[float, float]:
    match value:
        case [int() | float() as low, int() | float() as high] if -_LARGEST < low <= high < _LARGEST:
            return float(low), float(high)
    raise FormatError(f"the range of '{name}' must be two finite numbers, [least, greatest], not {value!r}")


def _quoted(text: str) -> str:
    """JSON's strings are TOML's, except that TOML has no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
