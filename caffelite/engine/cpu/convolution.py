"""Choosing an algorithm for each convolution."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from math import prod

from caffelite.engine.cpu.folding import folded, folding_cycles, unstrided, winograd_problems
from caffelite.engine.cpu.packing import (
    NARROW,
    SHALLOW,
    as_panels,
    contract,
    contract_groups,
    dense,
    outside,
    pairings,
    pixelwise,
    transformed,
    windows_of,
)
from caffelite.engine.cpu.primitives import SparseProduct, Stencil, Winograd
from caffelite.engine.ops.convolution import Convolution
from caffelite.engine.ops.leaves import full
from caffelite.engine.ops.narrowing import in_type_of_input, widened
from caffelite.engine.ops.pointwise import affine
from caffelite.engine.ops.views import pad
from caffelite.engine.tensor import Shape, Tensor, channels_last
from caffelite.jit import current_target
from caffelite.jit.elements import BF16, BIASED8, UINT8
from caffelite.kernels import sparse
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Work, best_cut
from caffelite.kernels.product import product_work
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.stencil import MOST_TAPS
from caffelite.kernels.tile import choose_tile
from caffelite.kernels.window import Window
from caffelite.kernels.winograd import Problem

_NOMINAL_THREADS = 2
"""Algorithms round differently, so their choice must not depend on the real number of threads."""
_PACKING_CYCLES, _BALANCING_CYCLES = 0.1, 0.25  # for each float of the packed weights

learning: ContextVar[bool] = ContextVar("learning", default=False)
"""Whether the weights change from pass to pass, so that the cost of packing them counts."""


def convolve(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    if not x.count or not weights.count:
        return full(op.result_shape(x, weights), 0)
    return in_type_of_input(partial(_convolve, op), x, weights)


def _convolve(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    outputs, channels, *taps = weights.shape
    if channels == 1 and outputs == op.groups and fits_stencil(x, op.windows):
        kernel = dense(widened(weights).reshape(outputs, *taps).transpose(1, 2, 0))
        return over_channels("sum", x, op.windows, op.space, kernel)
    streams = not taps and op.groups == 1 and weights.count > 8 * L2_FLOATS and not learning.get()
    if streams and x.shape[0] <= sparse.MOST_ROWS:
        width = sparse.sparse_width(outputs, weights.element.size if weights.element else 4)
        panels = as_panels(weights.transpose(1, 0), 0, width)
        return SparseProduct(outputs)(x, panels.reshape(*panels.shape[1:]))

    rows, columns, group = prod(_assumed_shape(op, x)), outputs // op.groups, _dot_group(op, x, weights)
    run = ceil_div(channels, group) if x.shape[1] >= NARROW or not taps or group > 1 else taps[-1]
    direct = _direct_cycles(op.groups, rows, ceil_div(channels, group) * prod(taps), run, columns)
    if group > 1 or (x.element and x.element.limits):
        direct.pop(True, None)
    # Only with bf16 may another way of rounding stand in: the other types are there to show what a device would get.
    free = x.element in (None, BF16) and not current_target().double
    if free and (problem := _winograd_problem(op, x, weights, min(direct.values()))):
        return _winograd(problem, op, x, weights)
    if group > 1:
        return _dotted(op, x, weights, group)
    return _direct(op, x, widened(weights), paired=min(direct, key=direct.__getitem__))


def _direct(op: Convolution, x: Tensor, weights: Tensor, paired: bool) -> Tensor:
    x = x if paired else widened(x)  # a paired product widens its rows as it balances them
    if x.shape[1] >= NARROW and x.order != channels_last(x.ndim):
        x = pixelwise(x)
    patches, depth = windows_of(x, op.windows, op.space, op.groups)
    return contract(*_operands(op, patches, weights, depth), batch_rank=1, paired=paired)


def _operands(op: Convolution, patches: Tensor, weights: Tensor, depth: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The two sides of the product, with the weights' axes `depth` as its depth."""
    rank, (outputs, *kernel) = weights.ndim, weights.shape
    a = patches.transpose(1, 0, *range(3, 1 + rank), *(2 if axis == 1 else axis - 1 + rank for axis in depth))
    return a, weights.reshape(op.groups, outputs // op.groups, *kernel).transpose(0, *(axis + 1 for axis in depth), 1)


def _dot_group(op: Convolution, x: Tensor, weights: Tensor) -> int:
    """How many channels a dot-product instruction takes at once, or 1 if none will be used."""
    if x.element is None or {BIASED8: UINT8}.get(x.element, x.element).name not in current_target().dots:
        return 1
    group = 4 // x.element.size
    worth_padding = op.groups == 1 and prod(weights.shape[1:]) >= 2 * SHALLOW
    return group if weights.shape[1] % group == 0 or worth_padding else 1


def _dotted(op: Convolution, x: Tensor, weights: Tensor, group: int) -> Tensor:
    channels = ceil_div(weights.shape[1], group) * group
    x, weights = pixelwise(pad(x, 1, [0], [channels * op.groups])), pad(weights, 1, [0], [channels])
    patches, _ = windows_of(x, op.windows, op.space, op.groups)
    a, b = _operands(op, patches, weights, [*range(2, x.ndim), 1])
    y = contract_groups(a[..., ::group], b, group)
    if x.element and x.element.bias:
        return affine(y, shift=weights.sum(range(1, x.ndim)).reshape(y.shape[1]).aligned(1, y.ndim) * -x.element.bias)
    return y


def fits_stencil(x: Tensor, windows: Sequence[Window]) -> bool:
    return len(windows) == 2 and x.shape[1] >= 4 and prod(window.size for window in windows) <= MOST_TAPS


def over_channels(fold: str, x: Tensor, windows: Sequence[Window], space: Shape, *weights: Tensor) -> Tensor:
    down, across = windows
    return Stencil(fold, (down, across), space)(pixelwise(x), outside(x, FOLDS[fold][0]), *weights)


def _assumed_shape(op: Convolution, x: Tensor) -> Shape:
    """The batch and space of the result, or if sizes keep changing, what is typical of a layer with these channels."""
    if not current_target().any_size:
        return x.shape[0], *op.space
    return 1, *[min(max(8192 // x.shape[1], 12), 64)] * len(op.space)


def _cycles(work: Work, paired: bool) -> float:
    packing = work.batches * work.panels * work.weights * (_PACKING_CYCLES + paired * _BALANCING_CYCLES)
    return best_cut(work, _NOMINAL_THREADS)[0] + packing * learning.get()


def _direct_cycles(batches: int, rows: int, depth: int, run: int, columns: int) -> dict[bool, float]:
    """The cost of a product, unpaired and perhaps paired."""
    target = current_target()
    tiles = [choose_tile(rows, depth, columns, paired, target) for paired in pairings(depth)]
    return {tile.paired: _cycles(product_work(batches, rows, depth, run, columns, tile), tile.paired) for tile in tiles}


def _winograd_problem(op: Convolution, x: Tensor, weights: Tensor, to_beat: float) -> Problem | None:
    """The Winograd algorithm that the cost model expects to be fastest, if it takes fewer cycles than `to_beat`."""
    outputs, channels, *_ = weights.shape
    problems = winograd_problems(op.windows, _assumed_shape(op, x), op.groups, channels, outputs // op.groups)
    costs = {p: _cycles(p.work(current_target()), p.paired) + folding_cycles(op.windows, p) for p in problems}
    best = min((problem for problem in problems if costs[problem] < to_beat), key=costs.__getitem__, default=None)
    return best and best._replace(shape=(x.shape[0], *op.space))


def _winograd(problem: Problem, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    filterings = down, across = problem.down, problem.across
    x, pads = unstrided(x, op.windows, problem)
    weights = folded(weights, op.windows, (0, 0), (down.taps, across.taps))
    taps = weights.reshape(problem.groups, problem.columns, problem.channels, down.taps * across.taps)
    panels = as_panels(taps.transpose(0, 3, 2, 1), 1, problem.tile(current_target()).width)
    return Winograd(problem, pads)(x, outside(x, 0), transformed(panels, filterings, problem.paired))
