"""Where `resize_param` puts an image."""

from typing import NamedTuple

import numpy as np

from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import ResizeParameter


class Fit(NamedTuple):
    """A resized image inside its frame, in pixels. The two differ only if the image is padded."""

    top: int
    left: int
    height: int
    width: int
    frame_height: int
    frame_width: int

    @property
    def frame(self) -> tuple[int, int]:
        return self.frame_height, self.frame_width


def fit(param: ResizeParameter, height: int, width: int) -> Fit:
    """The place of an image of this size. Sides are rounded down from float32, as SSD rounds them."""
    if not param.height or not param.width:
        raise DefinitionError("resize_param needs a height and a width of at least 1")
    rows, columns = param.height, param.width
    if param.resize_mode == ResizeParameter.WARP:
        return Fit(0, 0, rows, columns, rows, columns)

    aspect, wanted = np.float32(width / height), np.float32(columns / rows)
    if param.resize_mode == ResizeParameter.FIT_SMALL_SIZE:
        if aspect < wanted:
            rows = max(int(columns / aspect), rows)
        else:
            columns = max(int(rows * aspect), columns)
        return Fit(0, 0, rows, columns, rows, columns)

    if aspect > wanted:
        rows = max(int(columns / aspect), 1)
    else:
        columns = max(int(rows * aspect), 1)
    return Fit((param.height - rows) // 2, (param.width - columns) // 2, rows, columns, param.height, param.width)
