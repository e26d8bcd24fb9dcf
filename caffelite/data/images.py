"""Image files as Caffe sees them: bytes of shape (channels, height, width), in BGR order."""

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image


def decode_image(content: bytes, color: bool | None = None) -> NDArray[np.uint8]:
    """Decode to three channels (`color=True`) or one (`False`), turned upright as the EXIF data says.

    By default the image comes as it is stored: unturned, and gray, BGR or BGRA.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(content))
        if color is False:
            image.draft("L", None)  # a JPEG's own luminance, not one computed back from its colors
        image.load()
        if color is not None:
            ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError as error:
        raise DataError(f"The {len(content)} bytes are not an image in any known format") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Could not decode the image: {error}") from error

    if image.mode.startswith("I;16") and color is not None:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode.startswith(("I", "F")):
        raise DataError(f"The image has more than 8 bits per value (mode {image.mode}); store it as float_data")
    mode = _stored_mode(image) if color is None else "RGB" if color else "L"
    if image.mode != mode:
        image = image.convert(mode)
    planes = b"".join(image.tobytes("raw", band) for band in {"L": "L", "RGB": "BGR", "RGBA": "BGRA"}[mode])
    return np.frombuffer(planes, np.uint8).reshape(-1, image.height, image.width)


def _stored_mode(image: "Image") -> str:
    if image.mode in ("1", "L"):
        return "L"
    return "RGBA" if image.has_transparency_data else "RGB"
