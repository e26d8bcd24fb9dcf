"""What all decoders do: open a file with Pillow, take its planes, and bring them to the channels that are wanted."""

import io
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.engine.blob import MOST_PIXELS
from caffelite.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

Planes = NDArray[np.uint8]  # (channels, height, width): gray, BGR or BGRA
DeepPlanes = NDArray[np.uint16]

# Pillow knows more, and would hand PostScript, which is a program, to Ghostscript.
_FORMATS = (
    *("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "SUN", "TIFF", "WEBP"),  # OpenCV's
    *("DDS", "DIB", "ICO", "PCX", "PSD", "QOI", "SGI", "TGA"),  # others that hold only pixels
)


class Luminance(NamedTuple):
    """The weights of a gray value, in 32768ths. OpenCV's decoders differ in them."""

    blue: int
    green: int
    red: int
    rounding: int = 16384

    def of(self, planes: Planes | DeepPlanes) -> NDArray[np.int32]:
        """One plane, as deep as the given ones."""
        weighted: NDArray[np.int32] = np.einsum("c,chw", np.array(self[:3], np.int32), planes[:3])
        return (weighted[np.newaxis] + self.rounding) >> 15


USUAL_LUMINANCE = Luminance(3736, 19234, 9798)


def open_image(content: bytes) -> "ImageFile":
    """An image of which only the header has been read."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content))
    except UnidentifiedImageError as error:
        raise UnknownFormatError from error
    if image.format not in _FORMATS:
        raise DataError(f"The image is in {image.format} format, which is not supported: convert it to PNG")
    check_size(image.height, image.width)
    return image


class UnknownFormatError(Exception):
    """Pillow can make nothing of a file's header."""


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        raise DataError(f"The image has {height} x {width} pixels, and the limit is {MOST_PIXELS:,}")


def planes_of(image: "ImageFile", color: bool | None) -> Planes:
    """Pillow's pixels as bytes. There is an alpha plane only if `color` is None."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return high_bytes(np.asarray(image)[np.newaxis], color)
    if image.mode in ("I", "F"):
        raise DataError(f"The image has more than 16 bits per value (mode {image.mode}); store it as float_data")
    if image.mode in ("1", "L"):
        return bands(image, "L", "L")
    if image.has_transparency_data:
        return bands(image, "RGBA", "BGRA" if color is None else "BGR")
    return bands(image, "RGB", "BGR")


def bands(image: "Image", mode: str, names: str) -> Planes:
    """The named bands of the image in that mode."""
    converted = image if image.mode == mode else image.convert(mode)
    content = b"".join(converted.tobytes("raw", name) for name in names)
    return np.frombuffer(content, np.uint8).reshape(-1, converted.height, converted.width)


def deep_bands(content: bytes, names: str) -> DeepPlanes:
    """The named bands of a 16-bit color image. Pillow keeps one byte of each value, so it has to decode twice."""
    deep = np.uint16(0)
    for wants_high_byte in True, False:
        image = open_image(content)
        for number, tile in enumerate(image.tile):
            layout, *rest = [tile.args] if isinstance(tile.args, str) else tile.args or ()
            if ";16" not in layout:  # a TIFF with a plane for each band, which Pillow would read as bytes
                layout += ";16B" if content.startswith(b"MM") else ";16L"
            if not wants_high_byte:
                layout = layout[:-1] + ("L" if layout.endswith("B") else "B")
            image.tile[number] = tile._replace(args=(layout, *rest))
        deep = deep << 8 | bands(image, image.mode, names).astype(np.uint16)  # type: ignore[assignment]
    return np.asarray(deep)


def high_bytes(planes: DeepPlanes, color: bool | None) -> Planes:
    if color is None and len(planes) == 1:  # such as a map of depths, whose low bytes matter
        raise DataError("The image has more than 8 bits per value; store it as float_data")
    return (planes >> 8).astype(np.uint8)


def with_channels(planes: Planes, color: bool | None, luminance: Luminance = USUAL_LUMINANCE) -> Planes:
    """Three planes if `color` is True, one if it is False, and else all."""
    if color is None:
        return planes
    if len(planes) == 1:
        return planes.repeat(3, axis=0) if color else planes
    return planes[:3] if color else luminance.of(planes).astype(np.uint8)
