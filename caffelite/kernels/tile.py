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


class Tile(NamedTuple):
    rows: int
    vectors: int

    @property
    def cycles(self) -> float:
        """For one step in depth, on a core that starts two FMAs and two loads a cycle."""
        loads = self.rows + self.vectors
        return max(self.rows * self.vectors / 2, loads / 2, _FMA_LATENCY) + loads / 20 + self.vectors / 20

    @staticmethod
    def tallest(vectors: int, target: Target) -> Tile:
        """Besides the sums, registers must hold a row of the panel and one broadcast element."""
        return Tile(min((target.registers - vectors - 1) // vectors, _MOST_ROWS), vectors)


@cache
def panel_width(columns: int, target: Target) -> int:
    """The width that wastes least. It does not depend on the rows, so packed weights serve any input size."""
    tiles = [Tile.tallest(vectors, target) for vectors in range(1, 5 if target.registers > 16 else 4)]
    best = min(tiles, key=lambda tile: ceil_div(columns, tile.vectors * target.lanes) * tile.cycles / tile.rows)
    return best.vectors * target.lanes


def choose_tile(rows: int, width: int, target: Target) -> Tile:
    tallest = Tile.tallest(width // target.lanes, target)
    tiles = [Tile(height, tallest.vectors) for height in range(1, tallest.rows + 1)]
    return min(tiles, key=lambda tile: ceil_div(rows, tile.rows) * tile.cycles)


def unrolling(length: int) -> int:
    """How many steps in depth to take in one trip of the innermost loop."""
    return length if 0 < length <= 12 else next(steps for steps in (4, 3, 2, 1) if length % steps == 0)


class Lookahead:
    """Brings the next panel into the cache a little at each step, while `tiles` tiles work on this one."""

    def __init__(self, panel: View, tiles: Index, width: int, lines: int = 1) -> None:
        self._cursor, self._lines = Var(panel.pointer), lines
        self._pace = Int.of(width) // (tiles * lines)

    def step(self) -> None:
        for _ in range(self._lines):
            View(self._cursor.value, (), ()).prefetch()
            self._cursor.value = self._cursor.value.advanced(self._pace, "float")


def multiply(rows: Sequence[View], panel: View, vectors: int, unroll: int, lookahead: Lookahead) -> list[list[Vec]]:
    """result[r][v] = the sum over d of rows[r][d] * (vector v of panel[d]), where d may span several axes."""
    sums = [[Var(Vec.of(0.0)) for _ in range(vectors)] for _ in rows]
    *outer, length = rows[0].shape
    for at in grid(outer):
        runs, weights = [row[at] for row in rows], panel[at]
        for start in loop(0, length, unroll):
            for d in range(unroll):
                w = [weights.shifted(start)[d].load(Lanes(v * lane_count())) for v in range(vectors)]
                lookahead.step()
                for run, totals in zip(runs, sums, strict=True):
                    x = run.shifted(start)[d].splat()
                    for total, vector in zip(totals, w, strict=True):
                        total.value = fma(x, vector, total.value)
    return [[total.value for total in totals] for totals in sums]
