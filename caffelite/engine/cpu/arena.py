"""Packing the buffers of a plan into one block of memory, in which those that are never alive together overlap."""

from bisect import bisect
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from caffelite.engine.cpu.placement import Buffer, Step
from caffelite.engine.memory import ALIGNMENT
from caffelite.ir.sizes import ceil_div, hint, larger, same

_SLOTS_TRIED = 64  # of the largest and of the smallest, which keeps the time linear in the number of buffers


@dataclass
class _Slot:
    edges: list[int]
    """The steps at which it is taken and given back, in turn."""
    buffers: list[Buffer] = field(default_factory=list)

    def take(self, start: int, stop: int) -> bool:
        """Take it for these steps, if it is free in all of them."""
        at = bisect(self.edges, start)
        if at % 2 or (at < len(self.edges) and self.edges[at] < stop):
            return False
        self.edges[at:at] = start, stop
        return True


def pack(steps: Sequence[Step], outside: Container[Buffer]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer that is not `outside`, and the size of the whole, in bytes.

    From the largest down, a buffer goes into the middle of the first slot that is free throughout its life. So a pass
    stays within a few slots, which are likely to be in the cache. And since a step gives the first half of its rows to
    the first half of the threads, a thread writes cache lines that it had before, which no other core must give up.

    Where sizes vary, those at hand decide which buffers share a slot, and the slot is as large as the largest of them.
    """
    first: dict[Any, int] = {}
    last: dict[Any, int] = {}
    for number, step in enumerate(steps):
        for buffer in step.launch.buffers:
            if buffer not in outside:
                first.setdefault(buffer, number)
                last[buffer] = number
    homes = _in_place(steps, first, last)
    slots: list[_Slot] = []
    for buffer in sorted(last, key=lambda buffer: -hint(buffer.size)):
        life = first[buffer], last[buffer] + 1
        slot = next((s for s in slots[:_SLOTS_TRIED] + slots[-_SLOTS_TRIED:] if s.take(*life)), None)
        if slot is None:
            slots.append(slot := _Slot([*life]))
        slot.buffers.append(buffer)
    offsets: dict[Buffer, int] = {}
    top = 0
    for slot in slots:
        lengths = {buffer: ceil_div(buffer.size, ALIGNMENT) for buffer in slot.buffers}  # in cache lines
        room = reduce(larger, lengths.values())
        offsets |= {buffer: (top + (room - its) // 2) * ALIGNMENT for buffer, its in lengths.items()}
        top += room
    return offsets | {buffer: offsets[home] for buffer, home in homes.items()}, top * ALIGNMENT


def overwritable(steps: Sequence[Step], results: Container[Buffer], given: Container[Buffer]) -> dict[Buffer, Buffer]:
    """For some of the results, a given buffer that could be the same memory, as no later step reads it."""
    uses = [(buffer, number) for number, step in enumerate(steps) for buffer in step.launch.buffers]
    first, last = dict(reversed(uses)), dict(uses)
    homes: dict[Buffer, Buffer] = {}
    for number, step in enumerate(steps):
        for result, operand in step.may_overwrite:
            if result in results and operand in given and first.get(result) == last.get(operand) == number:
                homes[result] = operand
                del first[result], last[operand]
    return homes


def _in_place(steps: Sequence[Step], first: dict[Any, int], last: dict[Any, int]) -> dict[Buffer, Buffer]:
    """Results that take over an operand that dies with their step, and so extend its life. It is in the cache."""
    homes: dict[Any, Any] = {}
    for number, step in enumerate(steps):
        for result, operand in step.may_overwrite:
            home = homes.get(operand, operand)
            if result in last and first[result] == last.get(home) == number and same(result.size, home.size):
                homes[result], last[home] = home, last.pop(result)
    return homes
