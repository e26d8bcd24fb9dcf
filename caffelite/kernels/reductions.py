"""Sums and extremes of a formula's values along some axes."""

import operator
from collections.abc import Callable, Collection, Sequence
from math import prod

import numpy as np

from caffelite.jit import (
    Lanes,
    Launch,
    Target,
    Task,
    Var,
    Vec,
    View,
    across_lanes,
    grid,
    lane_count,
    loop,
    maximum,
    minimum,
    sweep,
    vectors,
)
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.region import Region, coalesced

LARGEST = float(np.finfo(np.float32).max)

FOLDS: dict[str, tuple[float, Callable[[Vec, Vec], Vec]]] = {
    "sum": (0.0, operator.add),
    "max": (-LARGEST, maximum),
    "min": (LARGEST, minimum),
}
"""What each kind of reduction starts from, and how it takes in another term. A NaN is never an extreme."""


def reduce(fold: str, terms: Fusion[Region], axes: Collection[int], out: Fusion[Region], target: Target) -> Launch:
    """Fold each result of `terms` along `axes`, where `out` has length 1, and hand them to `out`."""
    widest = max(terms.operands, key=lambda region: sum(map(bool, region.strides)))
    kept = [axis for axis in out.results[0].order if axis not in axes]
    folded = [axis for axis in widest.order if axis in axes]
    regions = [region.transposed(kept + folded) for region in terms.operands + out.arrays]
    regions = coalesced(regions, 0, len(kept))
    rank, count = len(regions[0].shape) - len(folded), len(terms.operands)
    terms = terms.holding(coalesced(regions[:count], rank, rank + len(folded)))
    out = out.holding([region.transposed(range(rank)) for region in regions[count:]])

    shape, last = terms.operands[0].shape, len(terms.operands[0].shape) - 1
    effort = prod(shape[rank:]) * (count + len(terms.formula.instructions) / 4)
    if _vector_cost(terms.operands, last, target) < _vector_cost(terms.operands, rank - 1, target):
        blocks = Blocks.of(shape[:rank], effort=effort + 10 * target.lanes)
        out = out.each(lambda region: region._replace(shape=(*region.shape, 1), strides=(*region.strides, 1)))
        return Launch(_fold_rows, blocks.tasks, (blocks, fold, terms.each(_loose), out.each(_loose)))

    # Several vectors side by side hide the latency of each one's chain of additions.
    abreast = next((n for n in (4, 2, 1) if shape[rank - 1] % (n * target.lanes) == 0), 0)
    blocks = Blocks.of(shape[:rank], effort=effort, granules=[max(abreast, 1) * target.lanes])
    terms = terms.each(lambda region: region.transposed([*range(rank - 1), *range(rank, last + 1), rank - 1]))
    return Launch(_fold_columns, blocks.tasks, (blocks, fold, abreast, terms.each(_loose), out.each(_loose)))


def _loose(region: Region) -> View:
    return region.loose_view(0)


def _vector_cost(operands: Sequence[Region], axis: int, target: Target) -> float:
    """The relative cost of an element if vectors lie along this axis: idle lanes, and gathers."""
    gathers = sum(region.strides[axis] not in (0, 1) for region in operands)
    return (1 + gathers * target.lanes) / max(1, min(operands[0].shape[axis], target.lanes))


def _fold_rows(task: Task, blocks: Blocks, fold: str, terms: Fusion[View], out: Fusion[View]) -> None:
    """Vectors lie along a folded axis, so each result ends with a fold across lanes."""
    start, combine = FOLDS[fold]
    for at in sweep(blocks.spans(task)):
        totals, part = [Var(Vec.of(start)) for _ in terms.formula.results], terms[at]
        *outer, length = part.operands[0].shape
        for position in grid(outer):
            for lanes in vectors(0, length):
                for total, term in zip(totals, part[position].evaluate(lanes), strict=True):
                    total.value = combine(total.value, lanes.mask.select(term, start))
        out[at].finish(Lanes(0, 1), *(across_lanes(combine, total.value) for total in totals))


def _fold_columns(task: Task, blocks: Blocks, fold: str, abreast: int, terms: Fusion[View], out: Fusion[View]) -> None:
    """Vectors lie along a kept axis, `abreast` at a time, or singly if that is 0 and the last one needs a mask."""
    start, combine = FOLDS[fold]
    *outer, inner = blocks.spans(task)
    for at in sweep(outer):
        part, width = terms[at], lane_count()
        groups = (
            ([Lanes(first + n * width) for n in range(abreast)] for first in loop(*inner, abreast * width))
            if abreast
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
