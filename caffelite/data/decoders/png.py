"""PNG: a row of chunks, each with its length, name, payload and checksum."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data.decoders import exif
from caffelite.data.decoders.planes import Luminance, Planes, deep_bands, open_image, planes_of, with_channels
from caffelite.errors import DataError
from caffelite.kernels.unfilter import FILTERS, unfilter

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_LUMINANCE = Luminance(3737, 19234, 9797)  # libpng's
_SRGB_GAMMA = 0.45455
_GRAY, _RGB, _PALETTE, _RGBA = 0, 2, 3, 6  # color types
_PLANES = {_GRAY: (0,), _RGB: (2, 1, 0), _RGBA: (2, 1, 0, 3)}  # which byte of a pixel each one is
_DEEP_TABLE_BITS = 11  # libpng looks up only so many bits of a 16-bit value


class _Parts(NamedTuple):
    bare: bytes  # the file without metadata
    compressed: bytes  # its pixels
    is_deep_color: bool
    gamma: float
    exif: bytes


def decode(content: bytes, color: bool | None) -> Planes:
    parts = _split(content, keeps_alpha=color is None)
    if color is False and parts.is_deep_color:
        planes = (_gray(deep_bands(parts.bare, "BGR"), parts.gamma) >> 8).astype(np.uint8)
    else:
        planes = _planes(parts, color)
        if color is False and len(planes) > 1:
            planes = _gray(planes, parts.gamma).astype(np.uint8)
    return planes if color is None else exif.upright(with_channels(planes, color), parts.exif)


def exif_data(content: bytes) -> bytes:
    return _split(content, keeps_alpha=False).exif


def stored_planes(content: bytes) -> NDArray[Any]:
    """The numbers in the file, upright and without alpha: a plane of palette indices or of grays, or three of BGR."""
    parts = _split(content, keeps_alpha=False)
    image = open_image(parts.bare)
    depth, color_type = content[24:26]
    planes: NDArray[Any]
    if color_type == _PALETTE or (color_type, depth) == (_GRAY, 16):
        planes = np.asarray(image)[np.newaxis]
    elif parts.is_deep_color:
        planes = deep_bands(parts.bare, "BGR")
    elif depth == 16:
        raise DataError("The image is 16-bit gray with alpha, of which only 8 bits can be read: save it without alpha")
    else:
        planes = _planes(parts, color=False)
        if depth < 8:  # Pillow has stretched them to 255
            planes = planes // (255 // (2**depth - 1))
    return exif.upright(np.asarray(planes), parts.exif)


def has_palette(content: bytes) -> bool:
    return content.startswith(SIGNATURE) and content[25:26] == bytes([_PALETTE])


def _planes(parts: _Parts, color: bool | None) -> Planes:
    """Pillow undoes filters slowly, so a kernel does that for the common kinds of file, if they are sound."""
    image = open_image(parts.bare)
    depth, color_type, *_, interlaced = parts.bare[24:29]
    if depth == 8 and color_type in _PLANES and not interlaced and "transparency" not in image.info:
        order = _PLANES[color_type]
        rows = _inflated(parts.compressed, image.height, 1 + image.width * len(order))
        if rows is not None and rows[:, 0].max() < len(FILTERS):
            return unfilter(rows, order)[: None if color is None else 3]
    return planes_of(image, color)


def _inflated(compressed: bytes, height: int, width: int) -> NDArray[np.uint8] | None:
    """None unless the stream holds just so many bytes."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(compressed, height * width + 1)
    except zlib.error:
        return None
    return np.ndarray((height, width), np.uint8, content) if len(content) == height * width else None


def _gray(planes: NDArray[Any], gamma: float) -> NDArray[Any]:
    """Where a file states its gamma, libpng weighs the colors in linear light."""
    if abs(gamma - 1) <= 0.05:
        return (_LUMINANCE._replace(rounding=0) if planes.dtype == np.uint8 else _LUMINANCE).of(planes)
    bits = 8 * planes.itemsize
    dropped = max(bits - _DEEP_TABLE_BITS, 0)
    levels = np.linspace(0, 1, 2 ** (bits - dropped))
    to_linear, from_linear = (
        ((2**bits - 1) * levels**power + 0.5).astype(planes.dtype) for power in (1 / gamma, gamma)
    )
    gray = from_linear[_LUMINANCE.of(to_linear[planes >> dropped]) >> dropped]
    is_gray = (planes == planes[0]).all(axis=0)
    return np.asarray(np.where(is_gray, planes[0], gray))


def _split(content: bytes, keeps_alpha: bool) -> _Parts:
    kept: list[bytes | memoryview] = [SIGNATURE]
    metadata: dict[bytes, bytes] = {}
    depth, color_type = content[24:26]
    pixels: list[memoryview] = []
    for name, chunk in _chunks(content):
        if name == b"IDAT":
            pixels.append(chunk[8:-4])
        if name in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            kept.append(chunk)
        elif name == b"eXIf" or (name in (b"gAMA", b"sRGB", b"tRNS") and not pixels):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                continue
            payload = metadata.setdefault(name, bytes(chunk[8:-4]))
            if name == b"tRNS" and keeps_alpha and (color_type == _PALETTE or (color_type, len(payload)) == (_RGB, 6)):
                kept.append(chunk)
    bare = content if sum(map(len, kept)) == len(content) else b"".join(kept)
    is_deep_color = depth == 16 and color_type in (_RGB, _RGBA)
    return _Parts(bare, b"".join(pixels), is_deep_color, _gamma(metadata), metadata.get(b"eXIf", b""))


def _gamma(metadata: dict[bytes, bytes]) -> float:
    if len(metadata.get(b"sRGB", b"")) == 1:
        return _SRGB_GAMMA
    stated = metadata.get(b"gAMA", b"")
    return int.from_bytes(stated) / 100_000 if len(stated) == 4 and any(stated) else 1


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    start, name = len(SIGNATURE), b""
    while start < len(content) and name != b"IEND":
        name = content[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(content[start : start + 4])
        yield name, memoryview(content)[start:end]
        start = end
