"""Moving packed weights into Winograd's domain.

In training this happens in every step, right before the product, which then finds the panels in the cache.
"""

from dataclasses import dataclass
from math import prod

from caffelite.jit import Bundle, Lanes, Launch, Task, Vec, View, fma, lane_count, loop, unravel
from caffelite.kernels.patches import Filterings
from caffelite.kernels.region import Region


@dataclass(frozen=True)
class _Schedule(Bundle):
    filterings: Filterings
    width: int


def transform_filters(filterings: Filterings, taps: Region, matrix: Region, points: Region) -> Launch:
    """From `taps` to `points`, both (batch, panel, y, x, depth, width). `matrix` is the first filtering's G."""
    schedule = _Schedule(filterings, taps.shape[-1])
    return Launch(_transform, prod(points.shape[:3]), (schedule, taps.view(), matrix.view(), points.view()))


def _transform(task: Task, s: _Schedule, taps: View, matrix: View, points: View) -> None:
    """A task makes one row of points, which are few enough streams for the memory and stay in the cache."""
    (down, across), depth = s.filterings, taps.shape[4]
    batch, panel, y = unravel(task.number, points.shape[:3])
    taps, points = taps[batch, panel], points[batch, panel, y]
    factors = [matrix[y, tap].splat() for tap in range(down.taps)]
    for d in loop(depth):
        for lanes in map(Lanes, range(0, s.width, lane_count())):
            row = [Vec.of(0.0)] * across.taps
            for tap, factor in enumerate(factors):
                row = [fma(taps[tap, x, d].load(lanes), factor, total) for x, total in enumerate(row)]
            for x, value in enumerate(across.transform_filter(row)):
                points[x, d].store(lanes, value)
