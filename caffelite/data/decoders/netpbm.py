"""PGM and PPM. Pillow stretches their values to the full range. OpenCV mostly does not, so masks keep labels."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.data.decoders.planes import Planes, check_size, high_bytes, with_channels
from caffelite.errors import DataError

SIGNATURES = b"P2", b"P3", b"P5", b"P6"  # gray and color as text, and both as binary

_COMMENT = rb"#[^\r\n]*+"
_HEADER = re.compile(rb"P(\d)" + rb"(?:\s|%s)++(\d{1,9})" % _COMMENT * 3 + rb"\D")


def decode(content: bytes, color: bool | None) -> Planes:
    planes, largest = stored_planes(content)
    if largest > 255:
        planes = high_bytes(planes, color)
    elif content.startswith(SIGNATURES[:2]):
        planes = (planes * 255 // largest).astype(np.uint8)
    return with_channels(planes, color)


def stored_planes(content: bytes) -> tuple[NDArray[Any], int]:
    """The values as the file has them, gray or BGR, and the largest that its header allows."""
    if not (header := _HEADER.match(content)):
        raise DataError("The image starts as a PGM or PPM file, but lacks its width, height or largest value")
    kind, width, height, largest = map(int, header.groups())
    check_size(height, width)
    if not 0 < largest < 2**16:
        raise DataError(f"The largest value of a PGM or PPM image is from 1 to 65535, not {largest}")
    count = height * width * (3 if kind in (3, 6) else 1)
    if kind >= 5:
        dtype = np.dtype(">u2" if largest > 255 else "u1")
        present = (len(content) - header.end()) // dtype.itemsize
        values = np.frombuffer(content, dtype, min(count, present), header.end())
    else:
        words = re.sub(_COMMENT, b" ", content[header.end() :]).split()[:count]
        values = np.array([min(int(word), largest) for word in words], np.uint16)
    if len(values) < count:
        raise DataError(f"The image ends after {len(values)} of its {count} values")
    return np.ascontiguousarray(values.reshape(height, width, -1).transpose(2, 0, 1)[::-1]), largest
