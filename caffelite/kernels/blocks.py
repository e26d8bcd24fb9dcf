"""Cutting a box of independent work into tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from caffelite.jit import Bundle, Runtime, Span, Task, least, team, unravel

SMALLEST_TASK = 12_000
"""In elements of a simple map. About half a microsecond: less than that is not worth sending to another core."""
TASKS_PER_THREAD = 8
"""Enough for stealing to even out a thread that falls behind."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Blocks(Bundle):
    shape: tuple[int, ...]
    block: tuple[int, ...]
    counts: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], *, effort: float = 1, granules: Sequence[int] = ()) -> Blocks:
        """Blocks that keep inner axes whole where they can. The last axes are cut only at multiples of `granules`."""
        room = max(SMALLEST_TASK / max(effort, 1), prod(shape) / (TASKS_PER_THREAD * team().size))
        block: list[int] = []
        for size, granule in zip(reversed(shape), [*reversed(granules), *[1] * len(shape)], strict=False):
            pieces = max(1, round(size / max(room, 1)))
            block.insert(0, ceil_div(ceil_div(size, pieces), granule) * granule)
            room /= min(block[0], size)
        return Blocks.sized(shape, block)

    @staticmethod
    def sized(shape: Sequence[int], block: Sequence[int]) -> Blocks:
        counts = map(ceil_div, shape, block)
        return Blocks(*(tuple(map(Runtime, numbers)) for numbers in (shape, block, counts)))

    @property
    def tasks(self) -> int:
        return prod(self.counts)

    def spans(self, task: Task) -> list[Span]:
        """Where the task starts and stops on each axis."""
        starts = [place * block for place, block in zip(unravel(task.number, self.counts), self.block, strict=True)]
        return [(at, least(at + block, size)) for at, block, size in zip(starts, self.block, self.shape, strict=True)]
