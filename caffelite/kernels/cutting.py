"""Dividing a product into tasks, by a model of its cost in cycles. The same model chooses among algorithms."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from caffelite.ir.records import record
from caffelite.ir.sizes import below, ceil_div, hint, is_symbolic, select, settled, smaller
from caffelite.jit import Bundle, Index, Span, Task, runtime, unravel
from caffelite.kernels.machine import Machine

_LONGEST_TASK = 10**8  # cycles, roughly. Ctrl-C waits for the task under way
_STRAGGLING = 0.02  # the part of a task by which the last thread is late
_UNHIDDEN = 0.2  # the part of the traffic that arithmetic does not hide
_SAMPLES = 2, 8, 32, 128, 512, 2048  # numbers of tiles, each of which stands for all within a factor of two


class Work(NamedTuple):
    """Independent products, each of tiles of rows times panels of columns."""

    batches: int
    tiles: int
    panels: int
    preparation: float
    """Cycles for a tile before its first panel."""
    product: float
    """Cycles for a tile and a panel."""
    held: int
    """Floats of a tile, which a task returns to for every panel."""
    weights: int
    """Floats of a panel."""
    warming: float = 0.0
    """Cycles for a panel before its first tile."""


@record
class Cut(Bundle):
    """A task takes one batch, one of `parts` ranges of its panels, and one of `blocks` ranges of its tiles."""

    batches: int
    parts: int
    blocks: int
    panels: int
    tiles: int

    @property
    def tasks(self) -> int:
        return self.batches * self.parts * self.blocks

    @property
    def height(self) -> int:
        """The most tiles in a block."""
        return ceil_div(self.tiles, self.blocks)

    def share(self, task: Task) -> tuple[Index, Span, Span]:
        """A task's batch, panels and tiles. Neighbouring tasks, which go to the same thread, have the same weights."""
        batch, part, block = unravel(task.number, (self.batches, self.parts, self.blocks))
        panels = self.panels * part // self.parts, self.panels * (part + 1) // self.parts
        return batch, panels, (self.tiles * block // self.blocks, self.tiles * (block + 1) // self.blocks)


def cut_for(work: Work, machine: Machine) -> Cut:
    """Where the number of tiles varies, the cut follows the best one for the nearest of a few numbers."""
    tiles, threads, usual = settled(work.tiles), machine.threads, _at_hand(work)
    if not is_symbolic(tiles):
        _, parts, blocks = _best_cut(usual, machine)
    else:
        parts = blocks = 0
        for sample in reversed(_SAMPLES):
            _, its_parts, its_blocks = _best_cut(usual._replace(tiles=sample), machine)
            if its_blocks > threads or sample == _SAMPLES[-1]:
                its_blocks = ceil_div(tiles * its_blocks, sample * threads) * threads
            near = 1 if sample == _SAMPLES[-1] else below(tiles, 2 * sample)
            parts, blocks = select(near, its_parts, parts), select(near, its_blocks, blocks)
    return Cut(*map(runtime, (work.batches, parts, smaller(blocks, tiles), work.panels, tiles)))


def cycles_for(work: Work, machine: Machine) -> float:
    """From start to end, at the size at hand."""
    return _best_cut(_at_hand(work), machine)[0]


def _at_hand(work: Work) -> Work:
    numbers: list[Any] = list(work)
    return Work(*map(hint, numbers))


@lru_cache(maxsize=8192)
def _best_cut(work: Work, machine: Machine) -> tuple[float, int, int]:
    """The cycles, parts and blocks.

    Large blocks use each fetched weight more often; small ones stay in the cache and spread over more threads.
    """
    threads = machine.threads
    fitting = ceil_div(work.tiles, threads * max(1, machine.caches.room // (8 * work.held)))
    counts = {1, 2, 3, 4, 8, *(ceil_div(fitting * n, 8) for n in (1, 2, 3, 4, 6, 8, 16))}
    fewest = threads * int(work.tiles * work.panels * work.product / (threads * _LONGEST_TASK))
    all_blocks = {min(work.tiles, max(n, fewest)) for n in (1, *(threads * count for count in counts))}
    all_parts = {min(work.panels, n) for n in (1, 2, threads, 2 * threads, 4 * threads)}
    return min((_cycles(work, parts, blocks, machine), parts, blocks) for parts in all_parts for blocks in all_blocks)


def _cycles(work: Work, parts: int, blocks: int, machine: Machine) -> float:
    room, costs = machine.caches.room, machine.costs
    tasks = work.batches * parts * blocks
    rounds = ceil_div(tasks, machine.threads)
    if rounds < 3:
        height, panels = float(ceil_div(work.tiles, blocks)), float(ceil_div(work.panels, parts))
    else:  # a thread's larger and smaller tasks average out
        height, panels = work.tiles / blocks, work.panels / parts
    held, weights = height * work.held, panels * work.weights

    from_l3 = weights if held + weights > room else 0  # the last task's weights are gone
    from_l3 += held if parts > 1 else 0  # another core may have made the rows
    from_l3 += held * panels if held > 0.75 * room else 0  # each panel finds them gone
    traffic = from_l3 * costs.from_l3
    preparation = height * work.preparation + panels * work.warming + costs.task
    usual = preparation + max(height * panels * work.product, traffic) + _UNHIDDEN * traffic
    first = max(usual, preparation + weights * costs.from_memory)  # the first task to need these weights
    firsts = ceil_div(rounds, blocks)
    sharing = costs.sharing + _STRAGGLING * usual if tasks > 1 else 0
    return firsts * first + (rounds - firsts) * usual + sharing
