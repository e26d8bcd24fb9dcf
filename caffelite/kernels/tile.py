"""The heart of every product: a few rows times a panel of columns, summed in registers.

The right-hand matrix is packed into *panels*, each a tile's width of columns with the whole depth contiguous. A step
in depth loads one row of the panel, broadcasts one element of each left-hand row, and does rows x vectors FMAs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from caffelite.jit import Lanes, Target, Var, Vec, View, fma, grid, lane_count, loop
from caffelite.jit.elements import Element, dot
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.lookahead import CACHE_LINE, Lookahead

_MOST_ROWS = 10  # each row may need a general register for its address
_FMA_LATENCY = 4
_L1_FLOATS = 6 * 1024  # of a panel that stays in the first cache beside the rows
_FLOATS_PER_CYCLE_FROM_L2 = 7.5

Sums = list[list[Var[Vec]]]


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, depth: int) -> float:
        """For a product and its results, on a core that starts two FMAs and two loads a cycle."""
        sums, loads = self.rows * self.vectors, self.rows + self.vectors
        fetching = self.width / _FLOATS_PER_CYCLE_FROM_L2 if depth * self.width > _L1_FLOATS else 0
        step = max(sums / 2, _FMA_LATENCY, loads / 2, fetching) + loads / 40
        return depth * step + sums + 15


@lru_cache(maxsize=8192)
def choose_tile(rows: int, depth: int, columns: int, target: Target, vectors: int | None = None) -> Tile:
    """The tile that wastes least. Its width does not depend on the rows, so packed weights serve any input size."""

    def tallest(vectors: int) -> Tile:
        """Besides the sums, registers hold a row of the panel and a broadcast element."""
        return Tile(min((target.registers - vectors - 1) // vectors, _MOST_ROWS), vectors, target.lanes)

    widths = map(tallest, [vectors] if vectors else range(1, 5 if target.registers > 16 else 4))
    best = min(widths, key=lambda tile: ceil_div(columns, tile.width) * tile.cycles(depth) / tile.rows)
    if target.any_size:
        return best
    heights = [best._replace(rows=height) for height in range(1, best.rows + 1)]
    return min(heights, key=lambda tile: ceil_div(rows, tile.rows) * tile.cycles(depth))


def row_stride(floats: int) -> int:
    """Room for a row in scratch memory: an odd number of cache lines, so that rows do not compete for a cache set."""
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE


def unrolling(length: int) -> int:
    """How many steps in depth to take in one trip of the innermost loop."""
    return length if 0 < length <= 12 else next(steps for steps in (4, 3, 2, 1) if length % steps == 0)


def vectors_of(row: View, count: int) -> list[Vec]:
    return [row.load(Lanes(v * lane_count())) for v in range(count)]


def store_vectors(row: View, values: Sequence[Vec]) -> None:
    for v, value in enumerate(values):
        row.store(Lanes(v * lane_count()), value)


def accumulate(sums: Sums, elements: Sequence[View], weights: Sequence[Vec], packed: Element | None = None) -> None:
    """One step in depth. If the weights' lanes are `packed` with narrow numbers, it takes that many of each row's."""
    for element, totals in zip(elements, sums, strict=True):
        x = element.word() if packed else element.splat()
        for total, vector in zip(totals, weights, strict=True):
            total.value = dot(packed, x, vector, total.value) if packed else fma(x, vector, total.value)


def multiply(
    rows: Sequence[View],
    panel: View,
    vectors: int,
    unroll: int,
    lookaheads: Sequence[Lookahead] = (),
    packed: Element | None = None,
    partial: Sequence[Sequence[Vec]] | None = None,
) -> list[list[Vec]]:
    """result[r][v] = the sum over d of rows[r][d] * (vector v of panel[d]), where d may span several axes.

    The sums go on from the `partial` ones, if those are given.
    """
    sums = [list(map(Var, row)) for row in partial or [[Vec.of(0.0)] * vectors] * len(rows)]
    *outer, length = rows[0].shape
    for at in grid(outer):
        runs, weights = [row[at] for row in rows], panel[at]
        for start in loop(0, length, unroll):
            for advance in lookaheads:
                advance(unroll)
            for d in range(unroll):
                row = vectors_of(weights.shifted(start)[d], vectors)
                accumulate(sums, [run.shifted(start)[d] for run in runs], row, packed)
    return [[t.value.bits().to_float() if packed and packed.limits else t.value for t in totals] for totals in sums]
