"""Choosing an algorithm for each convolution."""

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from math import prod

import numpy as np

from caffelite.engine.cpu.packing import (
    NARROW,
    as_panels,
    balanced,
    contract,
    contract_groups,
    dense,
    outside,
    pixelwise,
    windows_of,
)
from caffelite.engine.cpu.primitives import SparseProduct, Stencil, Winograd
from caffelite.engine.ops.convolution import Convolution
from caffelite.engine.ops.leaves import constant, full
from caffelite.engine.ops.narrowing import in_type_of_input, widened
from caffelite.engine.ops.pointwise import affine
from caffelite.engine.ops.reductions import Reduce
from caffelite.engine.ops.views import pad
from caffelite.engine.tensor import Shape, Tensor, channels_last, plain
from caffelite.jit import current_target
from caffelite.jit.elements import BF16, BIASED8, UINT8
from caffelite.kernels import sparse
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Work, best_cut
from caffelite.kernels.product import product_work
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.stencil import MOST_TAPS
from caffelite.kernels.tile import choose_tile
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Window
from caffelite.kernels.winograd import Problem

_FOLDING_CYCLES = 1.0  # for each float of an input whose stride is folded into its channels
_SHALLOW = 24  # a depth below which pairing cannot pay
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
        panels = as_panels(
            weights.transpose(1, 0), 0, sparse.sparse_width(outputs, weights.element.size if weights.element else 4)
        )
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
    worth_padding = op.groups == 1 and prod(weights.shape[1:]) >= 2 * _SHALLOW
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


def _pairings(depth: int) -> tuple[bool, ...]:
    return (False, True) if current_target().spare_adders and depth >= _SHALLOW else (False,)


def _cycles(work: Work, paired: bool) -> float:
    packing = work.batches * work.panels * work.weights * (_PACKING_CYCLES + paired * _BALANCING_CYCLES)
    return best_cut(work, _NOMINAL_THREADS)[0] + packing * learning.get()


def _direct_cycles(batches: int, rows: int, depth: int, run: int, columns: int) -> dict[bool, float]:
    """The cost of a product, unpaired and perhaps paired."""
    target = current_target()
    tiles = [choose_tile(rows, depth, columns, paired, target) for paired in _pairings(depth)]
    return {tile.paired: _cycles(product_work(batches, rows, depth, run, columns, tile), tile.paired) for tile in tiles}


def _winograd_problem(op: Convolution, x: Tensor, weights: Tensor, to_beat: float) -> Problem | None:
    """The Winograd algorithm that the cost model expects to be fastest, if it takes fewer cycles than `to_beat`."""
    if len(op.windows) != 2 or any(window.dilation > 1 for window in op.windows):
        return None
    taps = [ceil_div(window.size, window.stride) for window in op.windows]
    phases = prod(window.stride for window in op.windows)
    channels, columns = weights.shape[1] * phases, weights.shape[0] // op.groups
    if prod(taps) == 1 or channels < NARROW:
        return None
    problems = [
        Problem(down, across, _assumed_shape(op, x), op.groups, channels, columns, paired)
        for (down, across), paired in itertools.product(Filtering.choices(*taps), _pairings(channels))
    ]
    to_beat -= _FOLDING_CYCLES * prod(_assumed_shape(op, x)) * channels * op.groups * (phases > 1)
    costs = {problem: _cycles(problem.work(current_target()), problem.paired) for problem in problems}
    best = min((problem for problem in problems if costs[problem] < to_beat), key=costs.__getitem__, default=None)
    return best and best._replace(shape=(x.shape[0], *op.space))


def folded(x: Tensor, windows: Sequence[Window], before: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """x with each block of a stride's size as one pixel, which turns a strided convolution into a plain one."""
    (a, b), (height, width), (images, channels) = (window.stride for window in windows), sizes, x.shape[:2]
    blocks = pad(x, 2, before, [height * a, width * b]).reshape(images, channels, height, a, width, b)
    pixels = dense(blocks.transpose(0, 2, 4, 1, 3, 5)).reshape(images, height, width, channels * a * b)
    return pixels.transpose(0, 3, 1, 2)


@cache
def _filter_matrix(down: Filtering, across: Filtering) -> Tensor:
    return constant(np.kron(down.filter_matrix(), across.filter_matrix()))


def _winograd(problem: Problem, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    pads = op.windows[0].pad, op.windows[1].pad
    if any(window.stride > 1 for window in op.windows):
        sizes = problem.down.taps, problem.across.taps
        x = folded(x, op.windows, pads, [outputs + size - 1 for outputs, size in zip(op.space, sizes, strict=True)])
        weights, pads = folded(weights, op.windows, (0, 0), sizes), (0, 0)
    groups, channels, taps, target = problem.groups, problem.channels, prod(weights.shape[2:]), current_target()
    width = problem.tile(target).width
    packed = as_panels(weights.reshape(groups, problem.columns, channels, taps).transpose(0, 3, 2, 1), 1, width)
    count = packed.shape[1]
    matrix = _filter_matrix(problem.down, problem.across)
    terms = packed.reshape(groups, count, 1, taps, channels * width) * matrix.aligned(2, 5)
    panels = Reduce("sum", (3,), plain(5))(terms).reshape(groups, count, problem.points, channels, width)
    return Winograd(problem, pads)(pixelwise(x), outside(x, 0), balanced(panels) if problem.paired else panels)
