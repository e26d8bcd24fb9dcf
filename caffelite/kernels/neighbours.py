"""Sums over neighbouring channels, for local response normalisation."""

from caffelite.jit import Index, Lanes, Launch, Task, Vec, View, lane_count, loop, sweep
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced


def neighbour_sums(
    x: Region, channels: int, reach: int, squared: bool, out: Fusion[Region], machine: Machine
) -> Launch:
    """For each element, the sum of those at most `reach` away on the last axis, which is less than a vector."""
    x, *arrays = coalesced([x, *out.arrays], 0, len(x.shape) - 1)
    blocks = Blocks.of(x.shape[:-1], machine, effort=8 * channels)
    views = x.view().fixing(sizes={-1: channels}), out.holding(arrays).each(Region.view)
    return Launch(_neighbour_sums, blocks.tasks, (blocks, reach, squared, *views))


def _neighbour_sums(task: Task, blocks: Blocks, reach: int, squared: bool, x: View, out: Fusion[View]) -> None:
    channels, width = x.shape[-1], lane_count()
    assert isinstance(channels, int)
    last = (channels - 1) // width * width
    inner = range(width, max(last - width, width), width)  # vectors whose neighbours on both sides are whole

    for at in sweep(blocks.spans(task)):
        for starts in [0], loop(inner.start, inner.stop, width), range(inner.stop, last + 1, width):
            for start in starts:
                before, here, after = (_terms(x[at], start + side * width, squared) for side in (-1, 0, 1))
                total = here
                for distance in range(1, reach + 1):
                    total += before.shuffle(here, range(width - distance, 2 * width - distance))
                    total += here.shuffle(after, range(distance, width + distance))
                out[at].finish(_lanes(start, channels), total)


def _lanes(start: Index, channels: Index) -> Lanes:
    partial = isinstance(start, int) and isinstance(channels, int) and start + lane_count() > channels
    return Lanes(start, channels - start if partial else None)


def _terms(row: View, start: Index, squared: bool) -> Vec:
    """Zeros beyond the row's ends."""
    if isinstance(start, int) and start < 0:
        return Vec.of(0.0)
    lanes = _lanes(start, row.shape[0])
    x = lanes.mask.select(row.load(lanes), 0.0)
    return x * x if squared else x
