"""Packing the buffers of a plan into one block of memory, in which each is reused as soon as it is dead."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from caffelite.engine.cpu.placement import Buffer
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.tile import CACHE_LINE


def pack(uses: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the whole, given the buffers that each step touches.

    A buffer takes the lowest gap that fits. That keeps a pass in few addresses, which are then likely to be in cache.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    dying: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, step in last_use.items():
        dying[step].append(buffer)

    offsets: dict[Buffer, int] = {}
    gaps, top = [(0, 2**62)], 0
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in offsets:
                size = _rounded(buffer)
                index, (start, end) = next((n, gap) for n, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
                gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
                offsets[buffer], top = start, max(top, start + size)
        for buffer in dying[step]:
            _free(gaps, offsets[buffer], offsets[buffer] + _rounded(buffer))
    return offsets, top


def _rounded(buffer: Buffer) -> int:
    return ceil_div(max(buffer.size, 1), CACHE_LINE) * CACHE_LINE


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect(gaps, (start, end))
    if gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))
