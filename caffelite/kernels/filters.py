"""Moving packed weights into Winograd's domain.

The transformed weights are several times as large. Where many patches share them, they are made once, by a kernel of
their own. Where few do, Winograd's kernel makes each piece just before its use. The bits are the same.
"""

from math import prod

from caffelite.jit import Index, Lanes, Launch, Task, Vec, View, fma, lane_count, loop, unravel
from caffelite.kernels.patches import Filterings
from caffelite.kernels.region import Region


def transform_filters(filterings: Filterings, taps: Region, matrix: Region, points: Region) -> Launch:
    """From `taps` (batch, panel, channel, y, x, width) to `points` (batch, panel, y, x, channel, width).

    `matrix` is the first filtering's G.
    """
    arguments = filterings, taps.view().fixing(sizes={-1: taps.shape[-1]}), matrix.view(), points.view()
    return Launch(_transform, prod(points.shape[:3]), arguments)


def _transform(task: Task, filterings: Filterings, taps: View, matrix: View, points: View) -> None:
    """A task makes one row of points, which are few enough streams for the memory and stay in the cache."""
    batch, panel, y = unravel(task.number, points.shape[:3])
    transform_row(filterings, taps[batch, panel], matrix[y], points[batch, panel, y], taps.shape[2])


def transform_row(filterings: Filterings, taps: View, coefficients: View, points: View, channels: Index) -> None:
    """Fill one row of `points` (x, channel, width) from `taps` (channel, y, x, width), by that row of G."""
    (down, across), width = filterings, taps.shape[-1]
    assert isinstance(width, int)
    factors = [coefficients[y].splat() for y in range(down.taps)]
    for channel in loop(channels):
        for lanes in map(Lanes, range(0, width, lane_count())):
            row = [Vec.of(0.0)] * across.taps
            for y, factor in enumerate(factors):
                row = [fma(taps[channel, y, x].load(lanes), factor, total) for x, total in enumerate(row)]
            for x, value in enumerate(across.transform_filter(row)):
                points[x, channel].store(lanes, value)
