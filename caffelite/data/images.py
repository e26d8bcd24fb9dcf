"""Image files as OpenCV decodes them, held as Caffe holds them: bytes of shape (channels, height, width), in BGR."""

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import DataError, ShapeError, blaming
from caffelite.files import StrPath, describe, read_bytes
from caffelite.kernels.resize import bilinear

if TYPE_CHECKING:
    from PIL.Image import Image

Planes = NDArray[np.uint8]

MOST_PIXELS = 80_000_000  # a small file can claim any size
# Pillow knows more, and would hand PostScript, which is a program, to Ghostscript.
_FORMATS = (
    *("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "SUN", "TIFF", "WEBP"),  # OpenCV's
    *("DDS", "DIB", "ICO", "PCX", "PSD", "QOI", "SGI", "TGA"),  # others that hold only pixels
)

# Each of OpenCV's decoders makes gray in its own way: weights for blue, green and red, and what it adds, in 32768ths.
_GRAY = {"PNG": (3737, 19234, 9797, 0), "WEBP": (3735, 19235, 9798, 16384)}
_USUAL_GRAY = 3736, 19234, 9798, 16384


def read_image(path: StrPath, color: bool | None = True) -> Planes:
    """The pixels of `cv2.imread`. `color` is as in `decode_image`."""
    content = read_bytes(path)
    with blaming(describe(path)):
        return decode_image(content, color)


def decode_image(content: bytes, color: bool | None = None) -> Planes:
    """Decode to three channels (`color=True`) or one (`False`), turned upright as the EXIF data says.

    By default the image comes as it is stored: unturned, and gray, BGR or BGRA.
    """
    image = _load(content, color)
    if color is not None and (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        return np.array([np.asarray(image) >> 8] * (3 if color else 1), np.uint8)
    if image.mode.startswith(("I", "F")):
        raise DataError(f"The image has more than 8 bits per value (mode {image.mode}); store it as float_data")
    if not color and image.mode in ("1", "L"):
        return _planes(image, "L", "L")
    if image.mode == "CMYK" and image.format == "JPEG":
        inks = _planes(image, "CMYK", "YMCK").astype(np.uint16)
        white = 255 - inks[3]
        planes = np.array(white - (inks[:3] * white >> 8), np.uint8)
    elif image.has_transparency_data:
        planes = _planes(image, "RGBA", "BGRA" if color is None else "BGR")
    else:
        planes = _planes(image, "RGB", "BGR")
    if color is False:
        *weights, half = _GRAY.get(image.format or "", _USUAL_GRAY)
        return np.array([(np.einsum("c,chw", np.array(weights, np.int32), planes) + half) >> 15], np.uint8)
    return planes


def resize(image: Planes, height: int, width: int) -> Planes:
    """The pixels of `cv2.resize`, for (channels, height, width) bytes. Any number of threads may call it at once.

    (OpenCV rounds otherwise in one case: halving an image of two, or more than four, channels.)
    A transposed view of a (height, width, channels) array is read where it lies, and gives such a view.
    """
    if image.dtype != np.uint8 or image.ndim != 3 or not image.size:
        raise ShapeError(f"resize takes (channels, height, width) bytes, not {image.dtype} of shape {image.shape}")
    if min(height, width) < 1 or height * width > MOST_PIXELS:
        raise ShapeError(f"Cannot resize to {height} x {width}: an image has 1 to {MOST_PIXELS:,} pixels")
    if image.shape[1:] == (height, width):
        return image
    if image.strides[0] == 1:
        return bilinear(image.transpose(1, 2, 0)[np.newaxis], height, width).squeeze(0).transpose(2, 0, 1)
    return bilinear(image[..., np.newaxis], height, width)[..., 0]


def _load(content: bytes, color: bool | None) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content))
        if image.format not in _FORMATS:
            raise DataError(f"The image is in {image.format} format, which is not supported: convert it to PNG")
        if image.height * image.width > MOST_PIXELS:
            raise DataError(f"The image has {image.height} x {image.width} pixels, and the limit is {MOST_PIXELS:,}")
        if color is False:
            image.draft("L", None)  # a JPEG's own luminance, not one computed back from its colors
        image.load()
        if color is not None:
            ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError as error:
        raise DataError(f"The {len(content)} bytes are not an image in any known format") from error
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders let out whatever a damaged header leads to
        raise DataError(f"Could not decode the image: {error}") from error
    return image


def _planes(image: "Image", mode: str, bands: str) -> Planes:
    if image.mode != mode:
        image = image.convert(mode)
    content = b"".join(image.tobytes("raw", band) for band in bands)
    return np.frombuffer(content, np.uint8).reshape(-1, image.height, image.width)
