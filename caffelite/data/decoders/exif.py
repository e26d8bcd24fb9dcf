"""Turning a photo upright. Like OpenCV, this heeds only EXIF data, and takes what it cannot parse for no turn."""

import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from caffelite.data.decoders.planes import Planes

PREFIX = b"Exif\0\0"
_ORIENTATION = 0x112
_TEXTS = 0x10E, 0x10F, 0x110  # the description, make and model, which come before it


class Turn(NamedTuple):
    """The steps that bring a photo upright, in their order."""

    transposes: bool = False
    reverses_rows: bool = False
    reverses_columns: bool = False


def turn_of(exif: bytes) -> Turn:
    orientation = _orientation(exif.removeprefix(PREFIX))
    return Turn(5 <= orientation <= 8, orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7))


def upright(planes: Planes, exif: bytes) -> Planes:
    if not any(turn := turn_of(exif)):
        return planes
    if turn.transposes:
        planes = planes.swapaxes(1, 2)
    rows = -1 if turn.reverses_rows else 1
    columns = -1 if turn.reverses_columns else 1
    return np.ascontiguousarray(planes[:, ::rows, ::columns])


def _orientation(exif: bytes) -> int:
    """EXIF data is laid out as a TIFF file: a header, and a directory whose entries have 12 bytes each."""
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        magic, directory = struct.unpack_from(f"{order}2xHI", exif)
        (entries,) = struct.unpack_from(f"{order}H", exif, directory)
        for start in range(directory + 2, directory + 2 + 12 * entries, 12) if magic == 42 else ():
            tag, length, value = struct.unpack_from(f"{order}H2xIH", exif, start)
            if tag == _ORIENTATION:
                return int(value)
            if (
                tag in _TEXTS
                and length > 4
                and struct.unpack_from(f"{order}I", exif, start + 8)[0] + length > len(exif)
            ):
                break  # OpenCV reads no further
    return 1
