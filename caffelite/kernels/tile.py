"""The heart of every product: a few rows times a panel of columns, summed in registers.

The right-hand matrix is packed into *panels*, each a tile's width of columns with the whole depth contiguous. A step
in depth loads one row of the panel, broadcasts one element of each left-hand row, and does rows x vectors FMAs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from caffelite.ir.dtypes import DType
from caffelite.ir.sizes import ceil_div, hint, is_symbolic
from caffelite.jit import Lanes, Var, Vec, View, fma, grid, in_order, lane_count, loop
from caffelite.jit.narrow import dot
from caffelite.kernels.lookahead import CACHE_LINE, Lookahead
from caffelite.kernels.machine import Machine

_MOST_ROWS = 10  # each row may need a general register for its address

Sums = list[list[Var[Vec]]]


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, depth: int, machine: Machine) -> float:
        """For a product of this depth, and its results."""
        costs, depth = machine.costs, hint(depth)
        sums, loads = self.rows * self.vectors, self.rows + self.vectors
        stays_in_l1 = depth * self.width <= machine.caches.l1 // 2
        fetching = 0 if stays_in_l1 else self.width * costs.from_l2
        step = max(sums / 2, costs.fma_latency, loads / 2, fetching) + loads * costs.load
        return depth * step + sums + costs.tile


def best_tile(depth: int, columns: int, machine: Machine) -> Tile:
    """The best tile for many rows. Its width serves any number of rows, so weights are packed only once."""
    return _best_tile(hint(depth), columns, machine)


@lru_cache(maxsize=4096)
def _best_tile(depth: int, columns: int, machine: Machine) -> Tile:
    tiles = [tallest_tile(vectors, machine) for vectors in range(1, 5 if machine.registers > 16 else 4)]
    return min(tiles, key=lambda tile: ceil_div(columns, tile.width) * tile.cycles(depth, machine) / tile.rows)


def tallest_tile(vectors: int, machine: Machine) -> Tile:
    """Besides the sums, registers hold a row of the panel and a broadcast element."""
    return Tile(min((machine.registers - vectors - 1) // vectors, _MOST_ROWS), vectors, machine.lanes)


def fitted(tile: Tile, rows: int, depth: int, machine: Machine, panels: int = 0) -> Tile:
    """The tile, as much shorter as wastes least. Rows that vary get it whole or halved, which keeps kernels few.

    If the threads cannot share the `panels` evenly, they must share the tiles.
    """
    sharers = machine.threads if hint(panels) % machine.threads else 1
    return _fitted(tile, hint(rows), hint(depth), is_symbolic(rows), sharers, machine)


@lru_cache(maxsize=8192)
def _fitted(tile: Tile, rows: int, depth: int, varies: bool, sharers: int, machine: Machine) -> Tile:
    if varies:  # on average, half of the last tile is wasted
        halves = tile, tile._replace(rows=ceil_div(tile.rows, 2))
        return min(halves, key=lambda tile: (rows + (tile.rows - 1) / 2) / tile.rows * tile.cycles(depth, machine))
    heights = [tile._replace(rows=height) for height in range(1, tile.rows + 1)]
    return min(heights, key=lambda tile: ceil_div(rows, tile.rows * sharers) * tile.cycles(depth, machine))


def row_stride(floats: int) -> int:
    """Room for a row in scratch memory: an odd number of cache lines, so that rows do not compete for a cache set."""
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE


def unrolling(length: int) -> int:
    """How many steps in depth to take in one trip of the innermost loop."""
    if is_symbolic(length):
        return 1
    length = int(length)
    return length if 0 < length <= 12 else next(steps for steps in (4, 3, 2, 1) if length % steps == 0)


def vectors_of(row: View, count: int) -> list[Vec]:
    return [row.load(Lanes(v * lane_count())) for v in range(count)]


def store_vectors(row: View, values: Sequence[Vec]) -> None:
    for v, value in enumerate(values):
        row.store(Lanes(v * lane_count()), value)


def accumulate(sums: Sums, elements: Sequence[View], weights: Sequence[Vec], packed: DType | None = None) -> None:
    """One step in depth. If the weights' lanes are `packed` with narrow numbers, it takes that many of each row's."""
    for element, totals in zip(elements, sums, strict=True):
        x = element.word() if packed else element.splat()
        for total, vector in zip(totals, weights, strict=True):
            total.value = dot(packed, x, vector, total.value) if packed else fma(x, vector, total.value)
        in_order()


def multiply(
    rows: Sequence[View],
    panel: View,
    vectors: int,
    unroll: int,
    lookaheads: Sequence[Lookahead] = (),
    packed: DType | None = None,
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
