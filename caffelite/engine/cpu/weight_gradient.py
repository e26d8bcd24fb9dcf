"""Choosing an algorithm for the gradient of a convolution's weights."""

from dataclasses import replace
from math import prod

import numpy as np

from caffelite.engine.cpu.convolution import fits_stencil, folded
from caffelite.engine.cpu.packing import NARROW, contract, dense, pixelwise, windows_of
from caffelite.engine.cpu.primitives import StencilSums, WinogradSums
from caffelite.engine.ops.convolution import WeightGradient
from caffelite.engine.ops.leaves import constant, full
from caffelite.engine.ops.reductions import Reduce
from caffelite.engine.ops.views import slide
from caffelite.engine.tensor import Tensor, plain
from caffelite.jit import current_target
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS
from caffelite.kernels.toom_cook import Filtering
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
    if len(taps) == 2 and (transformed := (_transformed if channels >= NARROW else _by_phases)(op, x, dy)) is not None:
        return transformed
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


def _by_phases(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor | None:
    """For a strided first layer: with the stride folded into its few channels, it can be transformed too."""
    outputs, channels, height, width = op.result_shape(x, dy)
    (a, b), taps = (w.stride for w in op.windows), [ceil_div(w.size, w.stride) for w in op.windows]
    if channels * a * b < NARROW or min(taps) < 3 or any(w.dilation > 1 for w in op.windows):
        return None
    sizes = [size + count - 1 for size, count in zip(dy.shape[2:], taps, strict=True)]
    blocks = folded(x, op.windows, [w.pad for w in op.windows], sizes)
    sums = _transformed(replace(op, windows=tuple(map(Window, taps))), blocks, dy)
    if sums is None:
        return None
    whole = dense(sums.reshape(outputs, channels, a, b, *taps).transpose(0, 1, 4, 2, 5, 3))
    return dense(whole.reshape(outputs, channels, taps[0] * a, taps[1] * b)[:, :, :height, :width])


def _transformed(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor | None:
    """In Winograd's domain, if that is expected to be faster."""
    shape = outputs, channels, height, width = op.result_shape(x, dy)
    (down, across), target, groups = op.windows, current_target(), op.groups
    if height == width == 1 and down.pad == across.pad == 0:
        # The two sides are alike here, and with their roles exchanged the sums lie as the weights do.
        x, one = x[:, :, :: down.stride, :: across.stride], Filtering(1, 1)
        swapped = Problem(one, one, (dy.shape[0], *dy.shape[2:]), groups, outputs // groups, channels, paired=False)
        sums = _sums(swapped, dy, x, (0, 0))
        return sums.reshape(outputs, sums.count // outputs, 1, 1)[:, :channels]
    if target.double or any(window.stride > 1 or window.dilation > 1 for window in op.windows):
        return None
    problems = [
        Problem(*filterings, (dy.shape[0], *dy.shape[2:]), groups, channels, outputs // groups, paired=False)
        for filterings in Filtering.choices(height, width)
    ]
    costs = {problem: Division.of(problem, target).cycles for problem in problems}
    direct = _DIRECT_CYCLES * dy.count / target.lanes * channels * height * width
    problem = min((problem for problem in problems if costs[problem] < direct), key=costs.__getitem__, default=None)
    if problem is None:
        return None
    sums = _sums(problem, x, dy, (down.pad, across.pad))
    _, _, _, panels, points, panel_width = sums.shape
    matrix = constant(np.kron(problem.down.filter_matrix(), problem.across.filter_matrix()).T)
    terms = sums.reshape(groups * channels * panels, 1, points, panel_width) * matrix.aligned(1, 4)
    taps = Reduce("sum", (2,), plain(4))(terms).reshape(groups, channels, panels, height * width, panel_width)
    weights = dense(taps.transpose(0, 2, 4, 1, 3)).reshape(groups, panels * panel_width, channels, height, width)
    return weights[:, : problem.columns].reshape(*shape)


def _sums(problem: Problem, x: Tensor, dy: Tensor, pads: tuple[int, int]) -> Tensor:
    """Axes: 1, group, x's channel, panel of dy's channels, point, width."""
    tile, chunks, *_ = Division.of(problem, current_target())
    shape = chunks, problem.groups, problem.channels, ceil_div(problem.columns, tile.width), problem.points, tile.width
    return WinogradSums(shape, problem, pads)(x, dy, _zeros(x, dy)).sum([0])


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
