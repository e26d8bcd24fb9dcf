"""Choosing an algorithm for the gradient of a convolution's weights.

Every choice here decides the order of a sum. So it goes by the layer alone, or by a size under a guard.
"""

from math import prod

import numpy as np

from caffelite.engine.cpu.convolution import fits_stencil, unrolled
from caffelite.engine.cpu.folding import folding_cycles, unfolded, unfolding_cycles, unstrided, winograd_problems
from caffelite.engine.cpu.packing import FEW_CHANNELS, contract, dense, pixelwise, windows_of
from caffelite.engine.cpu.planning import Candidate, Planning
from caffelite.engine.cpu.primitives import StencilSums, WinogradSums
from caffelite.ir.dtypes import F64
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.assembly import slide
from caffelite.ir.ops.convolution import WeightGradient
from caffelite.ir.ops.leaves import constant
from caffelite.ir.ops.named_axes import rearrange
from caffelite.ir.sizes import ceil_div, loosely
from caffelite.ir.tensor import Tensor
from caffelite.ir.window import Window
from caffelite.kernels.machine import Machine
from caffelite.kernels.patches import POINTWISE
from caffelite.kernels.weight_gradient import Division
from caffelite.kernels.winograd import Problem

_FEWEST_PIXELS = 64  # below which the sums take longer to store and add up than to compute
_TYPICAL_SHAPE = 16, 20, 20


def weight_gradient(lower: Lowering[Planning], op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    (outputs, channels, *taps), machine = op.result_shape(x, dy), lower.context.machine
    if not taps and op.groups == 1:
        return contract(machine, dy.transpose(1, 0), x, batch_rank=0)
    x, dy = pixelwise(x) if x.shape[1] >= FEW_CHANNELS or op.groups > 1 else x, pixelwise(dy)
    if channels == 1 and outputs == op.groups:
        return _depthwise(op, x, dy)
    if channels >= FEW_CHANNELS and taps == [1, 1] and not any(window.pad for window in op.windows):
        return _pointwise(machine, op, x, dy)
    if problem := _winograd_problem(lower.context, op, x, dy):
        return _winograd(machine, problem, op, x, dy)
    return _direct(machine, op, x, dy)


def _zeros(x: Tensor, dy: Tensor) -> Tensor:
    return constant(np.zeros(max(x.shape[1], dy.shape[1])))


def _depthwise(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    shape = channels, _, *taps = op.result_shape(x, dy)
    if fits_stencil(x, op.windows):
        sums = StencilSums((x.shape[0], *taps, channels), unrolled(op.windows))(x, dy, _zeros(x, dy))
        return dense(rearrange(sums.sum([0]), "one h w c -> c one h w"))
    terms = slide(x, op.windows, dy.shape[2:]) * dy.aligned(0, dy.ndim + len(taps))
    return dense(terms.sum(range(2, dy.ndim)).sum([0]).reshape(*shape))


def _pointwise(machine: Machine, op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """The two sides of a 1x1 kernel are alike, and with their roles exchanged the sums lie as the weights do."""
    (outputs, channels, *_), (down, across) = op.result_shape(x, dy), op.windows
    shape = dy.shape[0], *dy.shape[2:]
    problem = Problem(*POINTWISE, (Window(1), Window(1)), shape, op.groups, outputs // op.groups, channels)
    sums = _sums(machine, problem, dy, x[:, :, :: down.stride, :: across.stride], (0, 0))
    return sums.reshape(outputs, sums.count // outputs, 1, 1)[:, :channels]


def _winograd_problem(planning: Planning, op: WeightGradient, x: Tensor, dy: Tensor) -> Problem | None:
    """How Winograd's algorithm would take it, if that beats the direct product on a typical batch."""
    (outputs, channels, *taps), machine = op.result_shape(x, dy), planning.machine
    problems = winograd_problems(op.windows, _TYPICAL_SHAPE, op.groups, channels, outputs // op.groups)
    shape = dy.shape[0], *dy.shape[2:]
    if not problems or machine.target.dtype == F64 or prod(shape) < _FEWEST_PIXELS or prod(shape[1:]) == 1:
        return None
    direct = machine.costs.direct_gradient * prod(_TYPICAL_SHAPE) * outputs / machine.lanes * channels * prod(taps)
    candidates: list[Candidate[Problem | None]] = [Candidate("direct gradient", direct, None)]
    for problem in problems:
        cycles = Division.of(problem, machine).cycles(problem, machine)
        cycles += folding_cycles(problem, machine.costs) + unfolding_cycles(problem, machine.costs)
        candidates.append(Candidate(f"gradient {problem.name}", cycles, problem._replace(shape=shape)))
    return planning.choose(op, (x, dy), candidates)


def _winograd(machine: Machine, problem: Problem, op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    x, pads = unstrided(x, problem)
    sums = _sums(machine, problem, x, dy, pads)
    taps = dense(rearrange(sums, "one g c panel (h w) width -> g panel width c h (w one)", h=problem.down.taps))
    weights = rearrange(taps, "g panel width c h w -> g (panel width) c h w")[:, : problem.columns]
    return unfolded(rearrange(weights, "g k c h w -> (g k) c h w"), op.windows)


def _sums(machine: Machine, problem: Problem, x: Tensor, dy: Tensor, pads: tuple[int, int]) -> Tensor:
    """Axes: 1, group, x's channel, panel of dy's channels, tap, width."""
    tile, chunks, *_ = Division.of(problem, machine)
    panels = ceil_div(problem.columns, tile.width)
    shape = loosely(chunks), problem.groups, problem.channels, panels, problem.points, tile.width
    return WinogradSums(shape, problem, pads)(x, dy, _zeros(x, dy))[..., : problem.taps, :].sum([0])


def _direct(machine: Machine, op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """A product whose depth is all pixels. If an image is deep enough, each has its own, and they are summed."""
    shape = outputs, channels, *taps = op.result_shape(x, dy)
    images, _, *space = dy.shape
    patches, rows = windows_of(x, op.windows, tuple(space), op.groups)
    columns, pixels = outputs // op.groups, list(range(4, 4 + len(space)))
    apart = images > 1 and prod(space) >= max(_FEWEST_PIXELS, prod(taps) * channels // 4)
    chunks, together = (images, 1) if apart else (1, images)
    a = patches.reshape(chunks, together, *patches.shape[1:])
    a = a.transpose(0, 2, *(3 if axis == 1 else axis + x.ndim for axis in rows), 1, *pixels)
    b = dy.reshape(chunks, together, op.groups, columns, *space).transpose(0, 2, 1, *pixels, 3)
    partial = contract(machine, a, b, batch_rank=2)
    total = partial.reshape(partial.shape[0], chunks, outputs, *partial.shape[2:]).sum([1])
    places = {axis: 2 + number if number else 0 for number, axis in enumerate(rows)}
    return dense(total.transpose(1, 2, *(places[axis] for axis in range(1, x.ndim))).reshape(*shape))
