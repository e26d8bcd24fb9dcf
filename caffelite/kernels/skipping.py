"""A product that skips the zeros in its rows, of which a ReLU leaves about half.

Zeros differ from row to row, so a row is multiplied by itself: for each element that is not zero, a wide row of weights
is loaded and used once. That takes a load for each FMA, which only the first cache can supply. So the depth is cut into
*chunks* that fit there, and all of a task's rows meet one chunk before the next.

A task first marks its zeros. If they are too few to pay, it multiplies by tiles instead. For finite weights both give
the plain product's result, to the bit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from caffelite.ir.records import record
from caffelite.ir.sizes import ceil_div
from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Lanes,
    Launch,
    Mask,
    Task,
    Var,
    Vec,
    View,
    Words,
    grid,
    lane_count,
    least,
    loop,
    runtime,
    set_bits,
    sweep,
    unravel,
    when,
)
from caffelite.kernels.costs import Costs
from caffelite.kernels.cutting import Cut, Work, cut_for
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import prefetch, streaming
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import Tile, accumulate, multiply, store_vectors, tallest_tile, unrolling, vectors_of

_WORD = 64  # bits, each of which tells whether an element is there
_LEAD = 4  # rows by which the prefetching of results is ahead


class Chunk(NamedTuple):
    vectors: int
    lanes: int
    depth: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, run: int, density: float, costs: Costs) -> float:
        """For a row and a run of depth. Loads are the limit."""
        return run * density * (self.vectors + 1) / 2 + ceil_div(run, self.depth) * (self.vectors + costs.chunk)


@cache
def choose_chunk(run: int, columns: int, machine: Machine) -> Chunk:
    def deepest(vectors: int) -> Chunk:
        fitting = machine.caches.l1 * 2 // 3 // (vectors * machine.lanes) // machine.lanes * machine.lanes
        return Chunk(vectors, machine.lanes, min(max(fitting, machine.lanes), _WORD))

    chunks = map(deepest, range(1, min(machine.registers - 2, 16) + 1))
    return min(chunks, key=lambda chunk: ceil_div(columns, chunk.width) * chunk.cycles(run, 0.5, machine.costs))


@cache
def _dense_tile(chunk: Chunk, depth: int, machine: Machine) -> tuple[Tile, float]:
    """The best tile for a panel of the chunk's width, and its cycles for a row. The last tile across may overlap."""
    tiles = [tallest_tile(vectors, machine) for vectors in range(1, min(chunk.vectors, machine.registers // 6 + 1) + 1)]
    cycles = {tile: ceil_div(chunk.vectors, tile.vectors) * tile.cycles(depth, machine) / tile.rows for tile in tiles}
    best = min(tiles, key=cycles.__getitem__)
    return best, cycles[best] + 2 * chunk.vectors


def _break_even(chunk: Chunk, depth: int, run: int, machine: Machine) -> int:
    """How many of a row's elements may differ from zero, if skipping is to beat tiles."""
    none, half = (depth // run * chunk.cycles(run, density, machine.costs) for density in (0, 0.5))
    return round(depth / 2 * (_dense_tile(chunk, depth, machine)[1] - none) / (half - none))


def skipping_work(
    batches: int, rows: int, depth: int, run: int, columns: int, density: float, machine: Machine
) -> Work:
    """`run` is the length of the innermost depth axis, and `density` the share of elements that are not zero."""
    chunk = choose_chunk(run, columns, machine)
    marking = machine.costs.marking * depth / machine.lanes
    product = min(depth // run * chunk.cycles(run, density, machine.costs), _dense_tile(chunk, depth, machine)[1])
    weights = depth * chunk.width
    panels, warming = ceil_div(columns, chunk.width), weights * machine.costs.warming
    return Work(batches, rows, panels, marking, product, depth + chunk.width, weights, warming)


@record
class _Schedule(Bundle):
    chunk: Chunk
    tile: Tile
    break_even: int
    cut: Cut
    ragged: bool
    heavy: bool
    """Whether the weights are beyond the core's own caches."""


def skipping_product(a: Region, panels: Region, out: Fusion[Region], density: float, machine: Machine) -> Launch:
    """As `product` with one batch axis. The last axis of `a` is contiguous."""
    a, *arrays = coalesced([a, *out.arrays], 1, len(out.results[0].shape) - 1)
    (batches, *rows, columns), depth, run = arrays[0].shape, panels.shape[2], int(a.shape[-1])
    chunk = choose_chunk(run, columns, machine)
    cut = cut_for(skipping_work(batches, prod(rows), depth, run, columns, density, machine), machine)
    (tile, _), break_even = _dense_tile(chunk, depth, machine), runtime(_break_even(chunk, depth, run, machine))
    ragged, heavy = columns % chunk.width != 0, panels.size > machine.caches.room // 4
    schedule = _Schedule(chunk, tile, break_even, cut, ragged, heavy)
    sizes = dict(enumerate(a.shape[len(rows) + 1 :], len(rows) + 1))
    b = panels.split(2, tuple(sizes.values())).view().fixing(strides={-2: chunk.width})
    arguments = schedule, a.view().fixing(sizes=sizes), b, out.holding(arrays).each(Region.view)
    words = depth // run * ceil_div(run, chunk.depth)
    scratch = (cut.height + tile.rows) * chunk.width + cut.height * 2 * words
    return Launch(_skipping_product, cut.tasks, arguments, scratch)


class _Share(NamedTuple):
    """A task's part of the product."""

    a: View
    b: View
    out: Fusion[View]
    panels: tuple[Index, Index]
    first: Index
    height: Index
    partial: View
    """Sums in scratch memory, as (row, column of a panel)."""

    def place(self, row: Index) -> tuple[Index, ...]:
        return unravel(self.first + row, self.out.results[0].shape[:-1])


def _skipping_product(task: Task, s: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    batch, panels, (first, end) = s.cut.share(task)
    height, width = end - first, s.chunk.width
    partial = View(task.scratch, (height + s.tile.rows, width), (width, 1))
    share = _Share(a[batch], b[batch], out[batch], panels, first, height, partial)
    marks, nonzero = Words(partial[partial.shape[0]].pointer), Var(Int.of(0))  # the marks go by chunk and row
    for row in loop(height):
        for chunk, word in _marks(share.a[share.place(row)], s.chunk.depth):
            marks[chunk * height + row] = word
            nonzero.value += word.count_ones()
    sparse = nonzero.value < height * s.break_even
    with when(sparse):
        _by_rows(s, share, marks)
    with when(~sparse):
        _by_tiles(s, share)


def _by_rows(s: _Schedule, share: _Share, marks: Words) -> None:
    a, b, out, panels, _, height, partial = share
    rank, step, width = len(out.results[0].shape) - 1, s.chunk.depth, s.chunk.width
    *taps, run = a.shape[rank:]
    assert isinstance(run, int)
    chunks, outer = (*taps, ceil_div(run, step)), [0] * (rank - 1)
    next_rows, pace = a.shifted(*outer, 1), (height + (step * width - 1)) // height
    for panel, number in sweep([panels, (0, prod(chunks))]):
        *tap, place = unravel(number, chunks)
        weights, last = b[panel, *tap].shifted(place * step), Int.of(number).equals(prod(chunks) - 1)
        for row in loop(height):
            at = share.place(row)
            if s.heavy:
                prefetch(weights[step].shifted(row * pace), pace)
            prefetch(next_rows[*at, *tap].shifted(place * step), step, nearest=True)
            totals = [Vec.of(0.0)] * s.chunk.vectors
            if prod(chunks) != 1:  # else `partial` is never written, and reading pages that are not mapped is slow
                prefetch(partial[row + 1], width, nearest=True)
                started = Mask.of(Int.of(number) > 0)
                totals = [started.select(total, 0.0) for total in vectors_of(partial[row], s.chunk.vectors)]

            elements, sums = a[*at, *tap].shifted(place * step), list(map(Var, totals))
            for d in set_bits(marks[number * height + row]):
                accumulate([sums], [elements[d]], vectors_of(weights[d], s.chunk.vectors))
            totals = [total.value for total in sums]
            with when(~last):
                store_vectors(partial[row], totals)
            with when(last):
                _finish(s, out, at, panel, totals)


def _by_tiles(s: _Schedule, share: _Share) -> None:
    """The sums pass through `partial`, which keeps the code of the epilogue short."""
    a, b, out, panels, _, height, partial = share
    tile, width, run = s.tile, s.chunk.width, a.shape[-1]
    assert isinstance(run, int)
    tiles = (height + (tile.rows - 1)) // tile.rows
    for panel in loop(*panels):
        ahead = [streaming(b[panel + 1], tile.width // tiles, int(s.heavy))]
        for top in loop(0, height, tile.rows):
            rows = [a[share.place(least(top + r, height - 1))] for r in range(tile.rows)]
            for start in loop(0, width, tile.width):
                column = least(start, width - tile.width)
                weights = b[panel].shifted(*[0] * len(rows[0].shape), column)
                sums = multiply(rows, weights, tile.vectors, unrolling(run), ahead)
                for r, totals in enumerate(sums):
                    store_vectors(partial[r].shifted(column), totals)
            for row in loop(top, least(top + tile.rows, height)):
                _finish(s, out, share.place(row), panel, vectors_of(partial[row - top], s.chunk.vectors))


def _finish(s: _Schedule, out: Fusion[View], at: tuple[Index, ...], panel: Index, totals: Sequence[Vec]) -> None:
    """Apply the epilogue to one row's share of a panel."""
    column, columns = panel * s.chunk.width, out.results[0].shape[-1]
    for view in out.arrays:
        if view.varies_along(len(at) - 1):
            prefetch(view[*at[:-1], at[-1] + _LEAD].shifted(column), s.chunk.width)
    out[at].finish_run(column, totals, columns if s.ragged else None)


def _marks(row: View, step: int) -> Iterator[tuple[Int, Int]]:
    """Loop over a row's chunks, giving each one's number and a bit for each of its elements that is not zero."""
    (*taps, run), number = row.shape, Var(Int.of(0))
    assert isinstance(run, int)
    for tap in grid(taps):
        for begin, stop, length in (0, run - run % step, step), (run - run % step, run, run % step or 1):
            for start in loop(begin, stop, length):
                word = Int.of(0)
                for n in range(0, length, lane_count()):
                    lanes = Lanes(start + n, length - n if n + lane_count() > length else None)
                    word += (row[tap].load(lanes).differs(0.0) & lanes.mask).as_word() * (1 << n)
                yield number.value, word
                number.value += 1
