"""Sums and extremes of a formula's values along some axes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from math import prod

from caffelite.ir.ops.reductions import IDENTITIES
from caffelite.ir.sizes import same
from caffelite.jit import (
    Index,
    Int,
    Lanes,
    Launch,
    Task,
    Var,
    Vec,
    View,
    across_lanes,
    grid,
    lane_count,
    least,
    loop,
    maximum,
    minimum,
    sweep,
    vectors,
)
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {"sum": operator.add, "max": maximum, "min": minimum}
"""How each kind of reduction takes in another term."""


def reduce(
    kind: str, terms: Fusion[Region], reduced: Sequence[int], by_rows: bool, out: Fusion[Region], machine: Machine
) -> Launch:
    """Reduce each result of `terms` along the `reduced` axes, where `out` has length 1, and hand them to `out`.

    Vectors lie along the last reduced axis if `by_rows`, and else along a kept one. That and the order of the reduced
    axes decide the order of the terms. Strides, and so which axes happen to merge, do not.
    """
    kept = [axis for axis in out.results[0].order if axis not in reduced]
    regions = [region.transposed([*kept, *reduced]) for region in terms.operands + out.arrays]
    regions = coalesced(regions, 0, len(kept))
    rank, count = len(regions[0].shape) - len(reduced), len(terms.operands)
    terms = terms.holding(coalesced(regions[:count], rank, rank + len(reduced)))
    out = out.holding([region.transposed(range(rank)) for region in regions[count:]])

    shape, last = terms.operands[0].shape, len(terms.operands[0].shape) - 1
    effort = prod(shape[rank:]) * (count + len(terms.formula.instructions) // 4)
    if by_rows:
        blocks = Blocks.of(shape[:rank], machine, effort=effort + 10 * machine.lanes)
        out = out.each(lambda region: region._replace(shape=(*region.shape, 1), strides=(*region.strides, 1)))
        aligned = last == rank or same(shape[last] % machine.lanes, 0)
        return Launch(_reduce_rows, blocks.tasks, (blocks, kind, aligned, terms.each(_loose), out.each(_loose)))

    # Several vectors side by side hide the latency of each one's chain of additions.
    unroll = next((n for n in (4, 2, 1) if same(shape[rank - 1] % (n * machine.lanes), 0)), 0)
    blocks = Blocks.of(shape[:rank], machine, effort=effort, granules=[max(unroll, 1) * machine.lanes])
    terms = terms.each(lambda region: region.transposed([*range(rank - 1), *range(rank, last + 1), rank - 1]))
    return Launch(_reduce_columns, blocks.tasks, (blocks, kind, unroll, terms.each(_loose), out.each(_loose)))


def _loose(region: Region) -> View:
    return region.loose_view(0)


def _reduce_rows(task: Task, blocks: Blocks, kind: str, aligned: bool, terms: Fusion[View], out: Fusion[View]) -> None:
    """Term number n goes to lane n modulo the lanes, and each result ends with a reduction across those.

    If `aligned`, every row of terms begins in the first lane.
    """
    start, combine = IDENTITIES[kind], COMBINE[kind]
    for at in sweep(blocks.spans(task)):
        totals, part = [Var(Vec.of(start)) for _ in terms.formula.results], terms[at]
        *outer, length = part.operands[0].shape
        lane = Var(Int.of(0))
        for position in grid(outer):
            for lanes in vectors(0, length) if aligned else _from_lane(lane.value, length):
                for total, term in zip(totals, part[position].evaluate(lanes), strict=True):
                    total.value = combine(total.value, lanes.mask.select(term, start))
            lane.value = (lane.value + length) % lane_count()
        out[at].finish(Lanes(0, 1), *(across_lanes(combine, total.value) for total in totals))


def _from_lane(lane: Int, length: Index) -> Iterator[Lanes]:
    """Loop over a row by vectors, with its first element in this lane."""
    yield Lanes(0 - lane, lane + length, skipped=lane)
    yield from vectors(least(lane_count() - lane, length), length)


def _reduce_columns(task: Task, blocks: Blocks, kind: str, unroll: int, terms: Fusion[View], out: Fusion[View]) -> None:
    """Vectors lie along a kept axis, `unroll` at a time, or singly if that is 0 and the last one needs a mask."""
    start, combine = IDENTITIES[kind], COMBINE[kind]
    *outer, inner = blocks.spans(task)
    for at in sweep(outer):
        part, width = terms[at], lane_count()
        groups = (
            ([Lanes(first + n * width) for n in range(unroll)] for first in loop(*inner, unroll * width))
            if unroll
            else ([lanes] for lanes in vectors(*inner))
        )
        for group in groups:
            totals = [[Var(Vec.of(start)) for _ in terms.formula.results] for _ in group]
            for position in grid(part.operands[0].shape[:-1]):
                for lanes, its in zip(group, totals, strict=True):
                    for total, term in zip(its, part[position].evaluate(lanes), strict=True):
                        total.value = combine(total.value, term)
            for lanes, its in zip(group, totals, strict=True):
                out[at].finish(lanes, *(total.value for total in its))
