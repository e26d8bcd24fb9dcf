"""The heart of every product: a few rows times a panel of columns, summed in registers.

The right-hand matrix is packed into *panels*, each a tile's width of columns with the whole depth contiguous. A step
in depth loads one row of the panel, broadcasts one element of each left-hand row, and does rows x vectors FMAs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from caffelite.jit import Index, Int, Lanes, Target, Var, Vec, View, fma, grid, lane_count, loop
from caffelite.kernels.blocks import ceil_div

CACHE_LINE = 16
"""In floats."""
_MOST_ROWS = 10  # each row may need a general register for its address
_FMA_LATENCY = 4

Sums = list[list[Var[Vec]]]


class Tile(NamedTuple):
    rows: int
    vectors: int
    paired: bool = False
    """Whether it multiplies as in `paired.py`."""

    @property
    def step_cycles(self) -> float:
        """For one step in depth, on a core that starts two FMAs and two loads a cycle."""
        loads, fmas = self.rows + self.vectors, self.rows * self.vectors * (0.69 if self.paired else 1)
        return max(fmas / 2, loads / 2, _FMA_LATENCY * (0.67 if self.paired else 1)) + loads / (
            20 if self.paired else 40
        )

    def cycles(self, depth: int) -> float:
        """For a whole product and its results."""
        return depth * self.step_cycles + self.rows * self.vectors * (3.5 if self.paired else 1) + 15

    @staticmethod
    def tallest(vectors: int, paired: bool, target: Target) -> Tile:
        """Besides the sums, registers hold a row of the panel and a broadcast element, or two of each and more."""
        others = 2 * vectors + 4 if paired else vectors + 1
        return Tile(min((target.registers - others) // vectors, _MOST_ROWS), vectors, paired)


@cache
def choose_tile(rows: int, columns: int, paired: bool, target: Target) -> Tile:
    """The tile that wastes least. Its width does not depend on the rows, so packed weights serve any input size."""
    widths = [Tile.tallest(vectors, paired, target) for vectors in range(1, 5 if target.registers > 16 else 4)]
    tallest = min(
        widths, key=lambda tile: ceil_div(columns, tile.vectors * target.lanes) * tile.step_cycles / tile.rows
    )
    heights = [tallest._replace(rows=height) for height in range(1, tallest.rows + 1)]
    return min(heights, key=lambda tile: ceil_div(rows, tile.rows) * tile.step_cycles)


def row_stride(floats: int) -> int:
    """Room for a row in scratch memory: an odd number of cache lines, so that rows do not compete for a cache set."""
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE


def unrolling(length: int) -> int:
    """How many steps in depth to take in one trip of the innermost loop."""
    return length if 0 < length <= 12 else next(steps for steps in (4, 3, 2, 1) if length % steps == 0)


class Lookahead:
    """Brings the next panel into the cache a little at each step, while `tiles` tiles work on this one."""

    def __init__(self, panel: View, tiles: Index, width: int, lines: int) -> None:
        self._cursor, self._lines = Var(panel.pointer), lines
        self._pace = Int.of(width) // (tiles * max(lines, 1))

    def step(self) -> None:
        for _ in range(self._lines):
            View(self._cursor.value, (), ()).prefetch()
            self._cursor.value = self._cursor.value.advanced(self._pace, "float")


def vectors_of(row: View, count: int) -> list[Vec]:
    return [row.load(Lanes(v * lane_count())) for v in range(count)]


def accumulate(sums: Sums, elements: Sequence[View], weights: View) -> None:
    """One step in depth."""
    w = vectors_of(weights, len(sums[0]))
    for element, totals in zip(elements, sums, strict=True):
        x = element.splat()
        for total, vector in zip(totals, w, strict=True):
            total.value = fma(x, vector, total.value)


def multiply(rows: Sequence[View], panel: View, vectors: int, unroll: int, lookahead: Lookahead) -> list[list[Vec]]:
    """result[r][v] = the sum over d of rows[r][d] * (vector v of panel[d]), where d may span several axes."""
    sums = [[Var(Vec.of(0.0)) for _ in range(vectors)] for _ in rows]
    *outer, length = rows[0].shape
    for at in grid(outer):
        runs, weights = [row[at] for row in rows], panel[at]
        for start in loop(0, length, unroll):
            for d in range(unroll):
                lookahead.step()
                accumulate(sums, [run.shifted(start)[d] for run in runs], weights.shifted(start)[d])
    return [[total.value for total in totals] for totals in sums]
