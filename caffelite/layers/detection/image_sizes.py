"""SSD's `name_size_file`, with which boxes go back to the pixels of their original images."""

from typing import NamedTuple

import numpy as np

from caffelite.data.fitting import fit
from caffelite.data.lists import numbered_lines, parse_number
from caffelite.engine import Array
from caffelite.errors import DataError, blaming
from caffelite.files import StrPath, describe
from caffelite.proto.caffe_pb2 import ResizeParameter


class ImageSize(NamedTuple):
    name: str
    height: int
    width: int


def read_image_sizes(path: StrPath) -> list[ImageSize]:
    """Lines of a name, which may hold spaces, a height and a width."""
    sizes = []
    for number, line in numbered_lines(path):
        with blaming(f"{describe(path)}, line {number}"):
            name, *words = line.rsplit(maxsplit=2)
            sides = [int(parse_number(word, integer=True)) for word in words]
            if len(sides) != 2 or min(sides) < 1:
                raise DataError(f"expected a name, and a height and a width of at least 1, not {line!r}")
            sizes.append(ImageSize(name, *sides))
    if not sizes:
        raise DataError(f"{describe(path)} lists no images")
    return sizes


def in_pixels(corners: Array, size: ImageSize, resize: ResizeParameter) -> Array:
    """Rows of four fractions of a resized image, as pixels of the original and clipped to it."""
    sides = np.array([size.width, size.height] * 2, np.float32)
    if resize.resize_mode == ResizeParameter.FIT_LARGE_SIZE_AND_PAD:
        place = fit(resize, size.height, size.width)
        frame = np.array([place.frame_width, place.frame_height] * 2, np.float32)
        start = np.array([place.left, place.top] * 2, np.float32)
        corners = np.divide(corners * frame - start, [place.width, place.height] * 2, dtype=np.float32)
    elif resize.resize_mode == ResizeParameter.FIT_SMALL_SIZE and resize.height_scale and resize.width_scale:
        corners = corners * np.array([resize.width_scale, resize.height_scale] * 2, np.float32) / sides
    pixels: Array = corners.clip(0, 1) * sides
    return pixels
