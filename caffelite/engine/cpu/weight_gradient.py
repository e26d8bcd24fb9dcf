"""Choosing an algorithm for the gradient of a convolution's weights."""

from math import prod

import numpy as np

from caffelite.engine.cpu.convolution import fits_stencil
from caffelite.engine.cpu.folding import folding_cycles, unfolded, unstrided, winograd_problems
from caffelite.engine.cpu.packing import NARROW, contract, dense, pixelwise, windows_of
from caffelite.engine.cpu.primitives import StencilSums, WinogradSums
from caffelite.engine.ops.convolution import WeightGradient
from caffelite.engine.ops.leaves import constant, full
from caffelite.engine.ops.views import slide
from caffelite.engine.tensor import Tensor
from caffelite.jit import current_target
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS
from caffelite.kernels.patches import POINTWISE
from caffelite.kernels.weight_gradient import Division
from caffelite.kernels.window import Window
from caffelite.kernels.winograd import Problem

_DIRECT_CYCLES = 0.6  # for a vector's multiply-add, with the copies that the direct product needs


def weight_gradient(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    shape = outputs, channels, *taps = op.result_shape(x, dy)
    if not x.count or not dy.count:
        return full(shape, 0)
    if not taps and op.groups == 1:
        return contract(dy.transpose(1, 0), x, batch_rank=0)
    x, dy = pixelwise(x) if x.shape[1] >= NARROW or op.groups > 1 else x, pixelwise(dy)
    if channels == 1 and outputs == op.groups:
        return _depthwise(op, x, dy)
    if channels >= NARROW and taps == [1, 1] and not any(window.pad for window in op.windows):
        return _pointwise(op, x, dy)
    if problem := _winograd_problem(op, x, dy):
        return _winograd(problem, op, x, dy)
    return _direct(op, x, dy)


def _zeros(x: Tensor, dy: Tensor) -> Tensor:
    return constant(np.zeros(max(x.shape[1], dy.shape[1])))


def _depthwise(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    shape = channels, _, *taps = op.result_shape(x, dy)
    if fits_stencil(x, op.windows):
        sums = StencilSums((x.shape[0], *taps, channels), (op.windows[0], op.windows[1]))(x, dy, _zeros(x, dy))
        return dense(sums.sum([0]).transpose(3, 0, 1, 2))
    terms = slide(x, op.windows, dy.shape[2:]) * dy.aligned(0, dy.ndim + len(taps))
    return dense(terms.sum(range(2, dy.ndim)).sum([0]).reshape(*shape))


def _pointwise(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """The two sides of a 1x1 kernel are alike, and with their roles exchanged the sums lie as the weights do."""
    (outputs, channels, *_), (down, across) = op.result_shape(x, dy), op.windows
    shape = dy.shape[0], *dy.shape[2:]
    problem = Problem(*POINTWISE, (Window(1), Window(1)), shape, op.groups, outputs // op.groups, channels)
    sums = _sums(problem, dy, x[:, :, :: down.stride, :: across.stride], (0, 0))
    return sums.reshape(outputs, sums.count // outputs, 1, 1)[:, :channels]


def _winograd_problem(op: WeightGradient, x: Tensor, dy: Tensor) -> Problem | None:
    """The Winograd algorithm that the cost model expects to be fastest, if it beats the direct product."""
    outputs, channels, *taps = op.result_shape(x, dy)
    shape, target = (dy.shape[0], *dy.shape[2:]), current_target()
    direct = _DIRECT_CYCLES * dy.count / target.lanes * channels * prod(taps)
    problems = [] if target.double else winograd_problems(op.windows, shape, op.groups, channels, outputs // op.groups)
    costs = {problem: _cycles(problem) + folding_cycles(op.windows, problem) for problem in problems}
    return min((problem for problem in costs if costs[problem] < direct), key=costs.__getitem__, default=None)


def _winograd(problem: Problem, op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    groups, channels, height, width = problem.groups, problem.channels, problem.down.taps, problem.across.taps
    x, pads = unstrided(x, op.windows, problem)
    sums = _sums(problem, x, dy, pads)
    *_, panels, _, panel_width = sums.shape
    taps = sums.reshape(groups, channels, panels, height * width, panel_width)
    weights = dense(taps.transpose(0, 2, 4, 1, 3)).reshape(groups, panels * panel_width, channels, height, width)
    return unfolded(weights[:, : problem.columns].reshape(dy.shape[1], channels, height, width), op.windows)


def _cycles(problem: Problem) -> float:
    return Division.of(problem, current_target()).cycles


def _sums(problem: Problem, x: Tensor, dy: Tensor, pads: tuple[int, int]) -> Tensor:
    """Axes: 1, group, x's channel, panel of dy's channels, tap, width."""
    tile, chunks, *_ = Division.of(problem, current_target())
    shape = chunks, problem.groups, problem.channels, ceil_div(problem.columns, tile.width), problem.points, tile.width
    return WinogradSums(shape, problem, pads)(x, dy, _zeros(x, dy))[..., : problem.taps, :].sum([0])


def _direct(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """A product whose depth is all pixels. If that is too deep for the cache, parts of the batch are summed."""
    shape = outputs, channels, *taps = op.result_shape(x, dy)
    images, _, *space = dy.shape
    patches, rows = windows_of(x, op.windows, tuple(space), op.groups)
    columns, pixels = outputs // op.groups, list(range(4, 4 + len(space)))
    depth = max(L2_FLOATS // (2 * (channels + min(columns, 64))), prod(taps) * channels)
    together = max(n for n in range(1, images + 1) if images % n == 0 and (n == 1 or n * prod(space) <= depth))
    chunks = images // together
    a = patches.reshape(chunks, together, *patches.shape[1:])
    a = a.transpose(0, 2, *(3 if axis == 1 else axis + x.ndim for axis in rows), 1, *pixels)
    b = dy.reshape(chunks, together, op.groups, columns, *space).transpose(0, 2, 1, *pixels, 3)
    partial = contract(a, b, batch_rank=2)
    total = partial.reshape(partial.shape[0], chunks, outputs, *partial.shape[2:]).sum([1])
    places = {axis: 2 + number if number else 0 for number, axis in enumerate(rows)}
    return dense(total.transpose(1, 2, *(places[axis] for axis in range(1, x.ndim))).reshape(*shape))
