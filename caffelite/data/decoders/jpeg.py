"""JPEG: marked segments, the last of which starts a scan of coded pixels."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from caffelite.data.decoders import exif
from caffelite.data.decoders.planes import Planes, bands, check_size, open_image, planes_of, with_channels

SIGNATURE = b"\xff\xd8\xff"

_START, _END = b"\xff\xd8", b"\xff\xd9"
_ENDLESS = _END * 256  # what libjpeg reads beyond the end of a file, enough to fill any table that was cut
_SEGMENT = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # the other markers have no length, and may lie in a scan
_BASELINE, _SCAN, _JFIF, _EXIF, _ADOBE, _COMMENT = 0xC0, 0xDA, 0xE0, 0xE1, 0xEE, 0xFE
_SHORTEST = {_JFIF: 14, _ADOBE: 12}  # of the only metadata that matter to libjpeg: they tell the color space
_PROGRESSIVE = 0xC2
_TABLES = 0xC4, 0xDB, 0xDD  # Huffman codes, quantisation and the restart interval


class _Parts(NamedTuple):
    head: bytes  # up to the first scan's coded pixels, without metadata
    body: memoryview
    exif: bytes
    has_one_scan: bool
    frame: bytes  # the depth, height, width and components, if the head has one usual frame and else only tables


def decode(content: bytes, color: bool | None) -> Planes:
    parts = _split(content)
    planes = with_channels(_pixels(parts, _ENDLESS, color), color)
    return planes if color is None else exif.upright(planes, parts.exif)


def exif_data(content: bytes) -> bytes:
    return _split(content).exif


def lacks_pixels(content: bytes) -> bool:
    """Whether this is a JPEG file that ends early, so that its last pixels depend on what might have followed."""
    if not content.startswith(SIGNATURE) or content.endswith(_END):
        return False
    parts = _split(content)
    if content.find(_END, len(content) - len(parts.body)) >= 0:  # cameras append data of their own
        return False
    with suppress(OSError):
        return not np.array_equal(_pixels(parts, _ENDLESS, None), _pixels(parts, b"\x5a" * 64 + _END, None))
    return True


def _pixels(parts: _Parts, ending: bytes, color: bool | None) -> Planes:
    """Pillow refuses a file without an end marker, so the body gets this `ending`."""
    content = b"".join([parts.head, parts.body, ending])
    if (planes := _load_plain(content, parts.frame, color)) is not None:
        return planes
    try:
        return _load(content, color)
    except OSError:
        # OpenCV keeps the pixels of a finished scan, whatever follows it.
        if not parts.has_one_scan or not (following := _SEGMENT.search(parts.body)):
            raise
        return _load(b"".join([parts.head, parts.body[: following.start()], _END]), color)


def _load_plain(content: bytes, frame: bytes, color: bool | None) -> Planes | None:
    """Hand a sound file of the usual kind straight to libjpeg. A small one takes as long to open as to decode."""
    from PIL import Image

    depth, height, width, components = struct.unpack_from(">BHHB", frame.ljust(6, b"\0"))
    if depth != 8 or components not in (1, 3) or not height or not width:
        return None
    check_size(height, width)
    mode, names = ("L", "L") if components == 1 or color is False else ("RGB", "BGR")
    try:
        return bands(Image.frombytes(mode, (width, height), content, "jpeg", mode, ""), mode, names)
    except ValueError:
        return None


def _load(content: bytes, color: bool | None) -> Planes:
    image = open_image(content)
    if color is False:
        image.draft("L", None)  # the file's own luminance, not one computed back from its colors
    if image.mode != "CMYK":
        return planes_of(image, color)
    inks = bands(image, "CMYK", "YMCK").astype(np.uint16)
    white = 255 - inks[3]
    return np.array(white - (inks[:3] * white >> 8), np.uint8)


def _split(content: bytes) -> _Parts:
    kept, metadata, components, end = [_START], b"", None, len(_START)
    others = []  # the segments that are neither tables nor metadata
    while found := _SEGMENT.search(content, end):
        marker, start = found[0][1], found.end() + 2
        end = max(found.end() + int.from_bytes(content[found.end() : start]), start)
        payload = content[start:end]
        is_metadata = 0xE0 <= marker <= 0xEF or marker == _COMMENT
        if not is_metadata or len(payload) >= _SHORTEST.get(marker, 2**16):
            kept.append(content[found.start() : end])
        if not is_metadata and marker not in (*_TABLES, _SCAN):
            others.append(payload if marker in (_BASELINE, _PROGRESSIVE) else b"")
        if marker == _EXIF and payload.startswith(exif.PREFIX):
            metadata = metadata or payload
        elif marker == _BASELINE:
            components = payload[5:6]
        elif marker == _SCAN:
            frame = others[0] if len(others) == 1 else b""
            return _Parts(b"".join(kept), memoryview(content)[end:], metadata, payload[:1] == components, frame)
    return _Parts(b"".join(kept), memoryview(b""), metadata, False, b"")
