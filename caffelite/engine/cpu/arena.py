"""Packing the buffers of a plan into one block of memory, in which those that are never alive together overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from caffelite.engine.cpu.placement import Buffer
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.tile import CACHE_LINE

_SLOTS_TRIED = 64  # of the largest and of the smallest, which keeps the time linear in the number of buffers


@dataclass
class _Slot:
    start: int
    lines: int
    taken: int = 0
    """A bit for each step."""


def pack(uses: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the whole, given the buffers that each step touches.

    From the largest down, a buffer goes into the middle of the first slot that is free throughout its life. So a pass
    stays within a few slots, which are likely to be in the cache. And since a step gives the first half of its rows to
    the first half of the threads, a thread writes lines that it had before, not ones that another core must give up.
    """
    last = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    first = {buffer: step for step in reversed(range(len(uses))) for buffer in uses[step]}
    slots: list[_Slot] = []
    offsets, top = {}, 0
    for buffer in sorted(last, key=lambda buffer: -buffer.size):
        life, lines = (2 << last[buffer]) - (1 << first[buffer]), ceil_div(buffer.size, CACHE_LINE)
        slot = next((s for s in slots[:_SLOTS_TRIED] + slots[-_SLOTS_TRIED:] if not s.taken & life), None)
        if slot is None:
            slots.append(slot := _Slot(top, lines))
            top += lines
        slot.taken |= life
        offsets[buffer] = (slot.start + (slot.lines - lines) // 2) * CACHE_LINE
    return offsets, top * CACHE_LINE
