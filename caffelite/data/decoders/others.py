"""The formats in which Pillow and OpenCV differ little, and those that OpenCV lacks."""

import re
import struct
from typing import TYPE_CHECKING

import numpy as np

from caffelite.data.decoders import exif
from caffelite.data.decoders.planes import USUAL_LUMINANCE, Luminance, Planes, open_image, planes_of, with_channels

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_CVT_COLOR = Luminance(3735, 19235, 9798)
_BIT_FIELDS = 3  # a BMP's "compression", if masks say where its colors are


def decode(content: bytes, color: bool | None) -> Planes:
    image = _open(content)
    luminance = _CVT_COLOR if image.format in ("AVIF", "JPEG2000", "WEBP") else USUAL_LUMINANCE
    planes = with_channels(planes_of(image, color), color, luminance)
    return planes if color is None else exif.upright(planes, _exif_data(image, content))


def exif_data(content: bytes) -> bytes:
    return _exif_data(_open(content), content)


def decode_bmp(content: bytes, color: bool | None) -> Planes:
    image = open_image(content)
    planes = planes_of(image, color)
    header_size, bits, compression, green_mask = struct.unpack_from("<I10xHI24xI", content[:62].ljust(62), 14)
    if image.mode == "P" and not np.ptp(_palette(image), axis=1).any():
        planes = planes[:1]  # all of its colors are gray
    elif header_size >= 40 and bits == 16:  # OpenCV shifts five or six bits up, where Pillow stretches them
        green_bits = 0xFC if (compression, green_mask) == (_BIT_FIELDS, 0x7E0) else 0xF8
        planes = planes & np.array([0xF8, green_bits, 0xF8], np.uint8).reshape(3, 1, 1)
    elif header_size >= 56 and compression == _BIT_FIELDS and color is False:  # the one gray that it makes with floats
        blue, green, red = planes * np.array([0.114, 0.587, 0.299], np.float32).reshape(3, 1, 1)
        planes = np.array([red + green + blue], np.uint8)
    return with_channels(planes, color)


def decode_gif(content: bytes, color: bool | None) -> Planes:
    image = open_image(content)
    planes = planes_of(image, None)
    if len(planes) == 4:  # the background shows through transparent pixels
        palette, number = _palette(image), image.info.get("background", 0)
        planes = planes.copy()
        planes[:3, planes[3] == 0] = palette[number, ::-1, np.newaxis] if number < len(palette) else 0
    return with_channels(planes, color, _CVT_COLOR)


def _palette(image: "ImageFile") -> Planes:
    """A row of red, green and blue for each color."""
    return np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)


def _whole_chunks(webp: bytes) -> bytes:
    """The file up to its first chunk that is cut short. Metadata comes after the pixels."""
    end = 12
    while (size := 8 + int.from_bytes(webp[end + 4 : end + 8], "little")) <= len(webp) - end:
        end += size + size % 2
    return b"RIFF" + (end - 8).to_bytes(4, "little") + webp[8:end].ljust(end - 8, b"\0")


def _open(content: bytes) -> "ImageFile":
    is_webp = content.startswith(b"RIFF") and content[8:12] == b"WEBP"
    return open_image(_whole_chunks(content) if is_webp else content)


def _exif_data(image: "ImageFile", content: bytes) -> bytes:
    if image.format != "AVIF":
        return bytes(image.info.get("exif", b""))
    # Pillow replaces the orientation there with that of the container, which OpenCV does not heed.
    found = re.search(rb"II\*\0|MM\0\*", content) if "exif" in image.info else None
    return content[found.start() :] if found else b""
