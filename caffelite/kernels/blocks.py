"""Cutting a box of independent work into tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from caffelite.ir.records import record
from caffelite.ir.sizes import ceil_div, larger, smaller
from caffelite.jit import Bundle, Span, Task, least, runtime, unravel
from caffelite.kernels.machine import Machine

SMALLEST_TASK = 12_000
"""In elements of a simple map. About half a microsecond: less than that is not worth sending to another core."""
TASKS_PER_THREAD = 8
"""Enough for stealing to even out a thread that falls behind."""


@record
class Blocks(Bundle):
    shape: tuple[int, ...]
    block: tuple[int, ...]
    counts: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], machine: Machine, *, effort: int = 1, granules: Sequence[int] = ()) -> Blocks:
        """Blocks that keep inner axes whole where they can. The last axes are cut only at multiples of `granules`.

        `effort` is the work for an element, as a multiple of that in a simple map.
        """
        room = larger(SMALLEST_TASK // larger(effort, 1), prod(shape) // (TASKS_PER_THREAD * machine.threads))
        block: list[int] = []
        for size, granule in zip(reversed(shape), [*reversed(granules), *[1] * len(shape)], strict=False):
            size = larger(size, 1)
            length = ceil_div(ceil_div(size, _nearest_quotient(size, larger(room, 1))), granule) * granule
            block.insert(0, length)
            room = _nearest_quotient(room, smaller(length, size))
        return Blocks.sized(shape, block)

    @staticmethod
    def sized(shape: Sequence[int], block: Sequence[int]) -> Blocks:
        counts = map(ceil_div, shape, block)
        return Blocks(*(tuple(map(runtime, numbers)) for numbers in (shape, block, counts)))

    @property
    def tasks(self) -> int:
        return prod(self.counts)

    def spans(self, task: Task) -> list[Span]:
        """Where the task starts and stops on each axis."""
        starts = [place * block for place, block in zip(unravel(task.number, self.counts), self.block, strict=True)]
        return [(at, least(at + block, size)) for at, block, size in zip(starts, self.block, self.shape, strict=True)]


def _nearest_quotient(a: int, b: int) -> int:
    """But at least 1."""
    return larger((a + b // 2) // b, 1)
