"""Moving a patch of an image into Winograd's domain and back, a vector of channels at a time, in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caffelite.jit import Index, Lanes, Vec, View, lane_count, least, loop, unravel, vectors
from caffelite.kernels.costs import Costs
from caffelite.kernels.formula import Fusion
from caffelite.kernels.image import Image
from caffelite.kernels.lookahead import CACHE_LINE
from caffelite.kernels.tile import row_stride
from caffelite.kernels.toom_cook import Filtering

LEAD = 2
"""Patches by which prefetching is ahead."""

Filterings = tuple[Filtering, Filtering]
"""Down and across."""
POINTWISE = Filtering(1, 1), Filtering(1, 1)
Transform = Callable[[Filtering, Sequence[Vec]], list[Vec]]


def transform_cycles(filterings: Filterings, costs: Costs) -> float:
    """For a vector of one point."""
    return costs.large_transform if filterings[0].size * filterings[1].size > 36 else costs.transform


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
    coming: Sequence[Index] | None,
    notice: Callable[[int, list[Vec]], None] | None = None,
) -> None:
    """Fill `points` from the pixels at `corner` (image, y, x). `channels` are the first one and how many.

    The patch at `coming` is prefetched meanwhile. `notice` is shown each row of pixels, a vector of channels at a time.
    """
    (n, top, left), (height, width), stride = corner, size, filterings[1].outputs
    pixels = [[image.pixel(n, top + y, left + x).shifted(channels[0]) for x in range(width)] for y in range(height)]
    lead = _distance(image.pixels, corner, coming or corner)
    for lanes in vectors(0, channels[1]):
        for pixel in (pixel for row in pixels for pixel in row[-stride:] if coming):
            pixel.shifted(lead)[lanes.start].prefetch()
        rows = []
        for y, row in enumerate(pixels):
            values = [pixel.load(lanes) for pixel in row]
            if notice:
                notice(y, values)
            rows.append(_along(filterings[1], transform, values))
        for x, column in enumerate(zip(*rows, strict=True)):
            for y, value in enumerate(_along(filterings[0], transform, column)):
                points[y * len(rows[0]) + x].store(Lanes(lanes.start), value)


def finish_patch(
    filterings: Filterings,
    points: View,
    corner: Sequence[Index],
    channel: Index,
    out: Fusion[View],
    ragged: bool,
    coming: Sequence[Index] | None,
) -> None:
    """Transform the products in `points` back, for the outputs from `corner` and `channel` on.

    An output beyond the edge goes to the nearest one that exists, before that one's own value does.
    """
    (down, across), (n, top, left), (_, height, width, columns) = filterings, corner, out.results[0].shape
    ys = [least(top + y, height - 1) for y in range(down.outputs)]
    xs = [least(left + x, width - 1) for x in range(across.outputs)]
    rows = [out[n, y] for y in ys]
    leads = [_distance(array, corner, coming or corner) for array in out.arrays]
    for start in loop(0, least(points.shape[1], columns - channel), lane_count()):
        lanes = Lanes(channel + start, columns - channel - start if ragged else None)
        products = [[points[y * across.size + x] for y in range(down.size)] for x in range(across.size)]
        halfway = [_along(down, Filtering.transform_products, [p.load(Lanes(start)) for p in ps]) for ps in products]
        for row, values in reversed(list(zip(rows, zip(*halfway, strict=True), strict=True))):
            for x, value in reversed(list(zip(xs, _along(across, Filtering.transform_products, values), strict=True))):
                for array, lead in zip(row.arrays, leads, strict=True):
                    if coming and array.varies_along(0):
                        array[x].shifted(lead)[lanes.start].prefetch()
                row[x].finish(lanes, value)


def _distance(view: View, start: Sequence[Index], end: Sequence[Index]) -> Index:
    steps: list[Index] = [(b - a) * stride for a, b, stride in zip(start, end, view.strides, strict=False)]
    return sum(steps[1:], steps[0])


def corner_of(filterings: Filterings, patch: Index, patches: Sequence[Index], pads: Sequence[int]) -> list[Index]:
    """The image, y and x at which a patch begins."""
    n, row, place = unravel(patch, patches)
    return [n, row * filterings[0].outputs - pads[0], place * filterings[1].outputs - pads[1]]


def _along(filtering: Filtering, transform: Transform, values: Sequence[Vec]) -> list[Vec]:
    return transform(filtering, values) if filtering.size > 1 else list(values)
