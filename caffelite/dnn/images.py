"""Between images, as OpenCV holds them, and batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.dnn.constants import CV_8U, CV_32F
from caffelite.engine import Array
from caffelite.engine.blob import MOST_PIXELS
from caffelite.engine.memory import new_batch
from caffelite.errors import DataError, ShapeError
from caffelite.kernels import resize

Image = NDArray[Any]
"""(height, width, channels)"""
Scalar = float | Sequence[float] | NDArray[Any]
"""OpenCV's: a number for each channel. Those left out are 0, so a lone number stands for the first channel only."""


def blobFromImage(
    image: ArrayLike,
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: Scalar | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> NDArray[Any]:
    """`blobFromImages` for a batch of one."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


def blobFromImages(
    images: Iterable[ArrayLike],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: Scalar | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> NDArray[Any]:
    """Resize to `size`, which is (width, height); swap red and blue; subtract the mean; scale; and stack as NCHW.

    With `crop`, an image keeps its proportions and loses its edges. Without a size, the first image gives it.
    """
    pictures = [_checked(image) for image in images]
    if len(counts := {picture.shape[2] for picture in pictures}) != 1:
        raise ShapeError(f"a batch needs one or more images with the same number of channels, not {sorted(counts)}")
    channels = counts.pop()
    width, height = pictures[0].shape[1::-1] if size is None or not any(size) else map(int, size)
    if min(height, width) < 1 or height * width > MOST_PIXELS:
        raise ShapeError(f"Cannot resize to {width} x {height}: an image has 1 to {MOST_PIXELS:,} pixels")
    order = (2, 1, 0, *range(3, channels)) if swapRB and channels > 2 else tuple(range(channels))
    terms = np.array([per_channel(mean, channels), [scalefactor] * channels], np.float32)
    as_bytes = all(picture.dtype == np.uint8 for picture in pictures)
    if ddepth != CV_32F and not (ddepth == CV_8U and as_bytes and scalefactor == 1 and not terms[0].any()):
        raise DataError("ddepth must be CV_32F, or CV_8U for images of bytes with no mean and no scalefactor")

    batch = new_batch((len(pictures), channels, height, width))
    for picture, result in zip(pictures, batch, strict=True):
        whole, zoom = _covering(picture, height, width) if crop else ((height, width), None)
        top, left = (whole[0] - height) // 2, (whole[1] - width) // 2
        if picture.dtype == np.uint8 and channels <= resize.WORD:
            resize.to_planes(picture, order, terms, result, whole, (top, left), zoom)
        else:
            window = _resized(picture, *whole, zoom)[top : top + height, left : left + width]
            for plane, channel, offset in zip(result, order, terms[0], strict=True):
                np.subtract(window[..., channel], offset, out=plane, dtype=np.float32)
            result *= terms[1, 0]
    return batch if ddepth == CV_32F else batch.astype(np.uint8)


def imagesFromBlob(blob_: ArrayLike) -> tuple[Array, ...]:
    """Each item of an NCHW batch as (height, width, channels), or as (height, width) if it has one channel."""
    batch = np.asarray(blob_, np.float32)
    if batch.ndim != 4:
        raise ShapeError(f"a batch of images has 4 axes, not shape {batch.shape}")
    return tuple((item[0] if len(item) == 1 else item.transpose(1, 2, 0)).copy() for item in batch)


def per_channel(scalar: Scalar | None, channels: int) -> Array:
    numbers, given = np.zeros(channels, np.float32), np.ravel(() if scalar is None else scalar)
    if len(given) > max(channels, 4):
        raise ShapeError(f"a mean has one number for each channel, not {len(given)} numbers for {channels}")
    numbers[: len(given)] = given[:channels]
    return numbers


def _checked(image: ArrayLike) -> Image:
    if image is None:
        raise DataError("the image is None, which is what cv2.imread gives for a file that it cannot read")
    array = np.asarray(image)
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
        raise ShapeError(f"an image is (height, width[, channels]) numbers, not {array.dtype} of shape {array.shape}")
    return np.atleast_3d(array)


def _covering(image: Image, height: int, width: int) -> tuple[tuple[int, int], float | None]:
    """The least size in the image's proportions that covers this one, and the factor that leads there."""
    zoom = float(np.float32(max(height / image.shape[0], width / image.shape[1])))
    rows, columns = round(image.shape[0] * zoom), round(image.shape[1] * zoom)
    if rows * columns > MOST_PIXELS:
        raise ShapeError(f"an image of shape {image.shape} is too narrow to be cropped to {width} x {height}")
    return (max(rows, height), max(columns, width)), None if (rows, columns) == image.shape[:2] else zoom


def _resized(image: Image, height: int, width: int, zoom: float | None) -> Image:
    if image.shape[:2] == (height, width):
        return image
    (above, below), down = resize.between(image.shape[0], height, zoom, flat_edges=True)
    (left, right), along = resize.between(image.shape[1], width, zoom, flat_edges=True)
    rows = image[above] * down[0, :, None, None] + image[below] * down[1, :, None, None]
    result: Image = rows.take(left, 1) * along[0, :, None] + rows.take(right, 1) * along[1, :, None]
    return result if image.dtype.kind == "f" else np.rint(result)
