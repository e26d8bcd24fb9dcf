"""From images, wherever they lie, to a batch of floats: crop, subtract the mean, scale and mirror in one sweep."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Int, Lanes, View, Words, lane_count, least, loop, when
from caffelite.jit.byte_view import ByteView
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to

ADDRESS, HEIGHT, WIDTH, TOP, LEFT, MIRRORED = FIELDS = range(6)
"""The columns of the table that has a row for each image."""


def crop(table: NDArray[np.int64], dtype: Any, mean: NDArray[np.float32], scale: float, y: NDArray[np.float32]) -> None:
    """y[n] = ((image n - mean) * scale)[its window], on the calling thread. Images are planes of uint8 or float32.

    The mean has the images' shape, or is (channels or 1, 1, 1).
    """
    fixed = dtype == np.uint8, mean.size > len(mean), scale
    step = mean[0].size if len(mean) > 1 else 0
    call_alone(_crop, fixed, table.ctypes.data, mean.ctypes.data, step, y.ctypes.data, *y.shape)


def _crop(
    of_bytes: bool, mean_image: bool, scale: float,
    table: Int, mean: Int, mean_step: Int, y: Int, count: Int, channels: Int, height: Int, width: Int,
) -> None:  # fmt: skip
    batch = View(pointer_to(y), (count * channels, height, width), (height * width, width, 1))
    for n in loop(count):
        image = Words(pointer_to(table)).at(n * len(FIELDS))
        address, rows, columns, top, left, mirrored = (image[field] for field in FIELDS)
        means = View(
            pointer_to(mean), (channels, rows, columns), (mean_step, *((columns, 1) if mean_image else (0, 0)))
        )
        for channel in loop(channels):
            for i in loop(height):
                start = (channel * rows + top + i) * columns + left
                source = (
                    ByteView(pointer_to(address)).at(start)
                    if of_bytes
                    else View(pointer_to(address), (width,), (1,)).shifted(start)
                )
                its_mean, row = means[channel, top + i].shifted(left), batch[n * channels + channel, i]
                with when(mirrored.equals(0)):
                    _row(source, its_mean, scale, row, mirror=False)
                with when(mirrored > 0):
                    _row(source, its_mean, scale, row, mirror=True)


def _row(x: ByteView | View, mean: View, scale: float, y: View, *, mirror: bool) -> None:
    width, n = Int.of(y.shape[0]), lane_count()

    def put(lanes: Lanes) -> None:
        value = ((x.load(lanes).to_float() if isinstance(x, ByteView) else x.load(lanes)) - mean.load(lanes)) * scale
        if not mirror:
            y.store(lanes, value)
        elif lanes.count is None:
            y.store(Lanes(width - n - lanes.start), value.shuffle(value, range(n)[::-1]))
        else:
            View(y[width - 1].pointer, y.shape, (-1,)).store(lanes, value)

    with when(width < n):
        put(Lanes(0, width))
    with when(width >= n):
        for start in loop(0, width, n):
            put(Lanes(least(start, width - n)))  # the last vector overlaps its neighbour: masks on bytes are slow
