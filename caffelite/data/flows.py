"""Middlebury's `.flo` files: a tag, a width and a height, and then each pixel's x and y, all little-endian."""

import struct

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import FormatError
from caffelite.files import StrPath, describe, read_bytes, write_bytes

_TAG = b"PIEH"
_HEADER = struct.Struct("<4sii")


def read_flow(path: StrPath) -> NDArray[np.float32]:
    """(2, height, width)"""
    content = read_bytes(path)
    if len(content) < _HEADER.size or not content.startswith(_TAG):
        raise FormatError(f"{describe(path)} is not a Middlebury .flo file")
    (_, width, height), size = _HEADER.unpack_from(content), len(content) - _HEADER.size
    if min(width, height) < 1 or size != 8 * width * height:
        raise FormatError(f"{describe(path)} is damaged: it has {size} bytes for {height} x {width} pixels of 8 each")
    return np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(height, width, 2).transpose(2, 0, 1)


def write_flow(path: StrPath, flow: NDArray[np.float32]) -> None:
    _, height, width = flow.shape
    write_bytes(path, _HEADER.pack(_TAG, width, height) + flow.transpose(1, 2, 0).astype("<f4").tobytes())
