"""Pixels to image files, with OpenCV's settings."""

import io
import struct
import zlib
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import DefinitionError

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "bmp": "BMP", "tif": "TIFF", "tiff": "TIFF", "webp": "WEBP"}
_FORMATS |= dict.fromkeys(["ppm", "pgm"], "PPM")
_SETTINGS: dict[str, dict[str, int]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}


def image_format(ending: str) -> str:
    """Pillow's name for the format of files with this ending."""
    if (name := _FORMATS.get(ending.lower().lstrip("."))) is None:
        raise DefinitionError(f"Images cannot be encoded as {ending!r}, only as {', '.join(_FORMATS)}")
    return name


def same_format(ending: str, other: str) -> bool:
    """Whether files with the `other` ending, which may be any, have the format of those with the first."""
    return image_format(ending) == _FORMATS.get(other.lower().lstrip("."))


def encode_image(pixels: NDArray[np.uint8], ending: str) -> bytes:
    """The file for gray, BGR or BGRA pixels of shape (channels, height, width)."""
    if (name := image_format(ending)) == "PNG":
        return _png(_interleaved(pixels))
    file = io.BytesIO()
    to_pillow(pixels).save(file, name, **_SETTINGS.get(name, {}))
    return file.getvalue()


def to_pillow(pixels: NDArray[np.uint8]) -> "Image":
    from PIL import Image

    rows = _interleaved(pixels)
    return Image.fromarray(rows[..., 0] if len(pixels) == 1 else rows)


def _interleaved(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(height, width, channels), with red first."""
    return np.stack([*pixels[2::-1], *pixels[3:]], axis=-1)


def _png(image: NDArray[np.uint8]) -> bytes:
    """The very bytes that OpenCV writes, which Pillow has no settings for: differences along rows, run-length coded."""
    height, width, channels = image.shape
    differences = np.diff(image, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    rows = np.insert(differences, 0, width > 1, axis=1)  # each starts with its filter: 1 is Sub, 0 is None
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    stream = bytearray(deflate.compress(rows.tobytes()) + deflate.flush())
    # libpng declares the smallest window that holds the image.
    header = (min(max((rows.size - 1).bit_length(), 8), 15) - 8) << 12 | 0x800
    stream[:2] = struct.pack(">H", header + 31 - header % 31)
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, {1: 0, 3: 2, 4: 6}[channels]),
        *(b"IDAT" + stream[start : start + 8192] for start in range(0, len(stream), 8192)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
