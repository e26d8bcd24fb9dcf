"""Image files as OpenCV decodes them, held as Caffe holds them: bytes of shape (channels, height, width), in BGR."""

from collections.abc import Callable

import numpy as np

from caffelite.data.decoders import exif, jpeg, masks, netpbm, others, png, tiff
from caffelite.data.decoders.masks import Mask
from caffelite.data.decoders.planes import Planes, UnknownFormatError
from caffelite.engine.blob import MOST_PIXELS
from caffelite.errors import DataError, ShapeError, blaming
from caffelite.files import StrPath, describe, read_bytes
from caffelite.kernels.resize import bilinear
from caffelite.log import logger
from caffelite.text import printable

_Decoders = dict[bytes | tuple[bytes, ...], Callable[[bytes, bool | None], Planes]]  # by how their files start

_AS_PILLOW: _Decoders = {jpeg.SIGNATURE: jpeg.decode, png.SIGNATURE: png.decode}
_AS_OPENCV: _Decoders = _AS_PILLOW | {
    tiff.SIGNATURES: tiff.decode,
    netpbm.SIGNATURES: netpbm.decode,
    b"BM": others.decode_bmp,
    b"GIF8": others.decode_gif,
}

CUT_SHORT = "The JPEG file ends early, so that part of the image is missing"


def read_image(path: StrPath, color: bool | None = True) -> Planes:
    """The pixels of `cv2.imread`. `color` is as in `decode_image`."""
    return decode_file(read_bytes(path), describe(path), color)


def read_mask(path: StrPath) -> Mask:
    """The class numbers in an image file, of shape (1, height, width): its palette indices, or its gray values."""
    content = read_bytes(path)
    with blaming(describe(path)):
        return _decode(content, None, {b"": masks.decode})


def decode_file(content: bytes, name: str, color: bool | None) -> Planes:
    """`decode_image` for the content of a file, which errors and warnings name."""
    with blaming(name):
        planes = decode_image(content, color)
    warn_if_cut_short(content, name)
    return planes


def warn_if_cut_short(content: bytes, name: str) -> None:
    """OpenCV, too, reads such a file with a warning, and makes the rest of it gray."""
    if jpeg.lacks_pixels(content):
        logger.warning(f"{printable(name)}: {CUT_SHORT}")


def decode_image(content: bytes, color: bool | None = None) -> Planes:
    """Decode to three channels (`color=True`) or one (`False`), turned upright as the EXIF data says.

    By default the image comes as it is stored: unturned, and gray, BGR or BGRA.
    """
    return _decode(content, color, _AS_OPENCV)


def exif_turn(content: bytes) -> exif.Turn:
    """How `decode_image` turns this file, which it can decode, when it is given a `color`."""
    if content.startswith(jpeg.SIGNATURE):
        return exif.turn_of(jpeg.exif_data(content))
    if content.startswith(png.SIGNATURE):
        return exif.turn_of(png.exif_data(content))
    return exif.Turn() if any(map(content.startswith, _AS_OPENCV)) else exif.turn_of(others.exif_data(content))


def decode_as_pycaffe(content: bytes) -> Planes:
    """Three channels. pycaffe does not use OpenCV, so it stretches a PGM's values and leaves a TIFF's alpha aside."""
    return _decode(content, True, _AS_PILLOW)


def resize(image: Planes, height: int, width: int) -> Planes:
    """The pixels of `cv2.resize`, for (channels, height, width) bytes. Any number of threads may call it at once.

    (OpenCV rounds otherwise in one case: halving an image of two, or more than four, channels.)
    A transposed view of a (height, width, channels) array is read where it lies, and gives such a view.
    """
    if image.dtype != np.uint8 or image.ndim != 3 or not image.size:
        raise ShapeError(f"resize takes (channels, height, width) bytes, not {image.dtype} of shape {image.shape}")
    check_new_size(height, width)
    if image.shape[1:] == (height, width):
        return image
    if image.strides[0] == 1:
        return bilinear(image.transpose(1, 2, 0)[np.newaxis], height, width).squeeze(0).transpose(2, 0, 1)
    return bilinear(image[..., np.newaxis], height, width)[..., 0]


def resize_mask(mask: Mask, height: int, width: int) -> Mask:
    """The values of `cv2.resize` with INTER_NEAREST, which makes up no class between two others."""
    check_new_size(height, width)
    for axis, size in (1, height), (2, width):
        if size != mask.shape[axis]:
            step = 1 / (size / mask.shape[axis])  # rounded twice, as in OpenCV
            mask = mask.take((np.arange(size) * step).astype(np.intp), axis, mode="clip")
    return mask


def check_new_size(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MOST_PIXELS:
        raise ShapeError(f"Cannot resize to {height} x {width}: an image has 1 to {MOST_PIXELS:,} pixels")


def _decode(content: bytes, color: bool | None, decoders: _Decoders) -> Planes:
    content = bytes(content)
    decode = next((decode for signature, decode in decoders.items() if content.startswith(signature)), others.decode)
    try:
        return decode(content, color)
    except UnknownFormatError as error:
        raise DataError(f"The {len(content)} bytes are not an image in any known format") from error
    except (DataError, MemoryError):
        raise
    except Exception as error:  # a damaged header can lead to anything
        raise DataError(f"Could not decode the image: {error}") from error
