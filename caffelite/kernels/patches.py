"""Moving a patch of an image into Winograd's domain and back, a vector of channels at a time, in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caffelite.jit import Index, Lanes, Vec, View, lane_count, least, loop, vectors
from caffelite.kernels.formula import Fusion
from caffelite.kernels.tile import CACHE_LINE, row_stride
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image

TRANSFORM_CYCLES = 2.5
"""For a vector of one point."""
_LEAD = 2  # patches by which prefetching is ahead

Filterings = tuple[Filtering, Filtering]
"""Down and across."""
Transform = Callable[[Filtering, Sequence[Vec]], list[Vec]]


def patch_strides(points: int, channels: int) -> tuple[int, int, int]:
    """Of transformed patches in scratch memory, as (patch, point, channel)."""
    room = channels + -channels % CACHE_LINE
    return row_stride(points * room), room, 1


def transform_patch(
    filterings: Filterings,
    transform: Transform,
    size: tuple[int, int],
    image: Image,
    corner: Sequence[Index],
    channels: tuple[Index, Index],
    points: View,
    prefetch: bool,
) -> None:
    """Fill `points` from the pixels at `corner` (image, y, x). `channels` are the first one and how many."""
    (n, top, left), (height, width), stride = corner, size, filterings[1].outputs
    pixels = [[image.pixel(n, top + y, left + x).shifted(channels[0]) for x in range(width)] for y in range(height)]
    lead = image.pixels.strides[2] * (_LEAD * stride)
    for lanes in vectors(0, channels[1]):
        for pixel in (pixel for row in pixels for pixel in row[-stride:] if prefetch):
            pixel.shifted(lead)[lanes.start].prefetch()
        rows = [_along(filterings[1], transform, [pixel.load(lanes) for pixel in row]) for row in pixels]
        for x, column in enumerate(zip(*rows, strict=True)):
            for y, value in enumerate(_along(filterings[0], transform, column)):
                points[y * len(rows[0]) + x].store(Lanes(lanes.start), value)


def finish_patch(
    filterings: Filterings, points: View, corner: Sequence[Index], out: Fusion[View], ragged: bool, prefetch: bool
) -> None:
    """Transform the products in `points` back, for the outputs (y, x, channel) from `corner` on.

    An output beyond the edge goes to the nearest one that exists, before that one's own value does.
    """
    (down, across), (top, left, channel), (height, width, columns) = filterings, corner, out.results[0].shape
    ys = [least(top + y, height - 1) for y in range(down.outputs)]
    xs = [least(left + x, width - 1) for x in range(across.outputs)]
    rows = [out[y] for y in ys]
    for start in loop(0, least(points.shape[1], columns - channel), lane_count()):
        lanes = Lanes(channel + start, columns - channel - start if ragged else None)
        products = [[points[y * across.size + x] for y in range(down.size)] for x in range(across.size)]
        halfway = [_along(down, Filtering.transform_products, [p.load(Lanes(start)) for p in ps]) for ps in products]
        for row, values in reversed(list(zip(rows, zip(*halfway, strict=True), strict=True))):
            for x, value in reversed(list(zip(xs, _along(across, Filtering.transform_products, values), strict=True))):
                if prefetch:
                    row.results[0].shifted(_LEAD * across.outputs)[x, lanes.start].prefetch()
                row[x].finish(lanes, value)


def _along(filtering: Filtering, transform: Transform, values: Sequence[Vec]) -> list[Vec]:
    return transform(filtering, values) if filtering.size > 1 else list(values)
