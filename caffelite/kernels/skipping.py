"""A product that skips the zeros in its rows, of which a ReLU leaves about half.

Zeros differ from row to row, so a row is multiplied by itself: for each element that is not zero, a wide row of weights
is loaded and used once. That takes a load for each FMA, which only the first cache can supply. So the depth is cut into
*chunks* that fit there, and all of a task's rows meet one chunk before the next. For finite weights the result is the
plain product's, to the bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

from caffelite.ir.sizes import ceil_div
from caffelite.jit import (
    Bundle,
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
    loop,
    set_bits,
    sweep,
    unravel,
    when,
)
from caffelite.kernels.costs import Costs
from caffelite.kernels.cutting import Cut, Work, cut_for
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import prefetch
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import accumulate, store_vectors, vectors_of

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
        step = max((self.vectors + 1) / 2, costs.skipping_step)
        return run * density * step + ceil_div(run, self.depth) * (self.vectors + costs.chunk)


@cache
def choose_chunk(run: int, columns: int, machine: Machine) -> Chunk:
    def deepest(vectors: int) -> Chunk:
        fitting = machine.caches.l1 * 2 // 3 // (vectors * machine.lanes) // machine.lanes * machine.lanes
        return Chunk(vectors, machine.lanes, min(max(fitting, machine.lanes), _WORD))

    chunks = map(deepest, range(1, min(machine.registers - 2, 16) + 1))
    return min(chunks, key=lambda chunk: ceil_div(columns, chunk.width) * chunk.cycles(run, 0.5, machine.costs))


def skipping_work(
    batches: int, rows: int, depth: int, run: int, columns: int, density: float, machine: Machine
) -> Work:
    """`run` is the length of the innermost depth axis, and `density` the share of elements that are not zero."""
    chunk = choose_chunk(run, columns, machine)
    marking = machine.costs.marking * depth / machine.lanes
    product = depth // run * chunk.cycles(run, density, machine.costs)
    weights = depth * chunk.width
    panels, warming = ceil_div(columns, chunk.width), weights * machine.costs.warming
    return Work(batches, rows, panels, marking, product, depth + chunk.width, weights, warming)


@dataclass(frozen=True)
class _Schedule(Bundle):
    chunk: Chunk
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
    schedule = _Schedule(chunk, cut, columns % chunk.width != 0, heavy=panels.size > machine.caches.room // 4)
    sizes = dict(enumerate(a.shape[len(rows) + 1 :], len(rows) + 1))
    b = panels.split(2, tuple(sizes.values())).view().fixing(strides={-2: chunk.width})
    arguments = schedule, a.view().fixing(sizes=sizes), b, out.holding(arrays).each(Region.view)
    words = depth // run * ceil_div(run, chunk.depth)
    return Launch(_skipping_product, cut.tasks, arguments, scratch=cut.height * (chunk.width + 2 * words))


def _skipping_product(task: Task, s: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    batch, panels, (first, end) = s.cut.share(task)
    a, b, out, height, step, width = a[batch], b[batch], out[batch], end - first, s.chunk.depth, s.chunk.width
    *row_shape, columns = out.results[0].shape
    *taps, run = a.shape[len(row_shape) :]
    assert isinstance(run, int)
    chunks, outer = (*taps, ceil_div(run, step)), [0] * (len(row_shape) - 1)
    partial = View(task.scratch, (height, width), (width, 1))
    marks = Words(partial[height].pointer)  # by chunk and row
    for row in loop(height):
        for chunk, word in _marks(a[unravel(first + row, row_shape)], step):
            marks[chunk * height + row] = word

    next_rows, share = a.shifted(*outer, 1), (height + (step * width - 1)) // height
    coming = [view.shifted(*outer, _LEAD) for view in out.arrays if view.varies_along(len(outer))]
    for panel, number in sweep([panels, (0, prod(chunks))]):
        *tap, place = unravel(number, chunks)
        weights, last = b[panel, *tap].shifted(place * step), Int.of(number).equals(prod(chunks) - 1)
        for row in loop(height):
            at = unravel(first + row, row_shape)
            if s.heavy:
                prefetch(weights[step].shifted(row * share), share)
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
                for view in coming:
                    prefetch(view[at].shifted(panel * width), width)
                out[at].finish_run(panel * width, totals, columns if s.ragged else None)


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
