"""Choosing an algorithm for each convolution."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from operator import itemgetter

from caffelite.engine.cpu.density import density
from caffelite.engine.cpu.folding import folded, folding_cycles, unstrided, winograd_problems
from caffelite.engine.cpu.packing import (
    NARROW,
    as_panels,
    contract,
    contract_groups,
    dense,
    filter_matrix,
    outside,
    pixelwise,
    windows_of,
)
from caffelite.engine.cpu.primitives import FewRowProduct, Filters, SkippingProduct, Stencil, Winograd
from caffelite.engine.ops.convolution import Convolution
from caffelite.engine.ops.leaves import full
from caffelite.engine.ops.narrowing import in_type_of_input, widened
from caffelite.engine.ops.pointwise import affine
from caffelite.engine.ops.views import pad
from caffelite.engine.tensor import Shape, Tensor, channels_last, plain
from caffelite.jit import current_target
from caffelite.jit.elements import BF16, BIASED8, UINT8
from caffelite.kernels import few_rows
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Work, best_cut
from caffelite.kernels.product import product_work
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.skipping import choose_chunk, skipping_work
from caffelite.kernels.stencil import MOST_TAPS
from caffelite.kernels.tile import choose_tile
from caffelite.kernels.window import Window
from caffelite.kernels.winograd import Problem

_NOMINAL_THREADS = 2
"""Algorithms round differently, so their choice must not depend on the real number of threads."""
_SHALLOW = 24  # channels, below which a product is too short for skipping or padding to pay
_TYPICAL_SIDE = 20
_DIRECT_PENALTY = 1.1
_PACKING_CYCLES = 0.1  # for each float of the packed weights

Way = tuple[float, Callable[[Convolution, Tensor, Tensor], Tensor]]
"""An algorithm: the cycles that it is expected to take, and what lowers a convolution to it."""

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
    if _streams(op, weights) and not learning.get() and x.shape[0] <= few_rows.MOST_ROWS:
        width = few_rows.panel_width(outputs, weights.element.size if weights.element else 4)
        panels = as_panels(weights.transpose(1, 0), 0, width)
        return FewRowProduct(outputs)(x, panels.reshape(*panels.shape[1:]))

    if problem := _winograd_problem(op, x, weights):
        return _winograd(problem, op, x, weights)
    # These all add the same terms in the same order, so the choice among them may go by the size at hand.
    ways = [*_direct_ways(op, x, weights), *_skipping_ways(op, x, weights), *_exchanged_ways(op, x, weights)]
    return min(ways, key=itemgetter(0))[1](op, x, weights)


def _streams(op: Convolution, weights: Tensor) -> bool:
    """Whether it is an inner product whose weights come from memory each time."""
    return not op.windows and op.groups == 1 and weights.count > 8 * L2_FLOATS


def _direct_ways(op: Convolution, x: Tensor, weights: Tensor) -> Iterator[Way]:
    (outputs, channels, *taps), group, target = weights.shape, _dot_group(op, x, weights), current_target()
    rows, depth, columns = prod(_assumed_shape(op, x)), ceil_div(channels, group) * prod(taps), outputs // op.groups
    run = ceil_div(channels, group) if x.shape[1] >= NARROW or not taps or group > 1 else taps[-1]
    work = product_work(op.groups, rows, depth, run, columns, choose_tile(rows, depth, columns, target))
    yield _cycles(work), partial(_dotted, group) if group > 1 else _direct


def _skipping_ways(op: Convolution, x: Tensor, weights: Tensor) -> Iterator[Way]:
    (outputs, run, *taps), rows = weights.shape, prod(_assumed_shape(op, x))
    if not x.element and run >= _SHALLOW and (share := density(x)) < 1:
        work = skipping_work(op.groups, rows, run * prod(taps), run, outputs // op.groups, share, current_target())
        yield _cycles(work), partial(_skipping, share)


def _exchanged_ways(op: Convolution, x: Tensor, weights: Tensor) -> Iterator[Way]:
    if learning.get() and _streams(op, weights) and not x.element and weights.order == plain(2):
        (outputs, depth), batch = weights.shape, x.shape[0]
        tile = choose_tile(outputs, depth, batch, current_target())
        yield _cycles(product_work(1, outputs, depth, depth, batch, tile)), _exchanged


def _winograd_problem(op: Convolution, x: Tensor, weights: Tensor) -> Problem | None:
    """Winograd's algorithm rounds in a way of its own, so it is chosen for the layer, whatever the input's size."""
    (outputs, channels, *taps), target = weights.shape, current_target()
    # Only with bf16 may another way of rounding stand in: the other types are there to show what a device would get.
    if op.direct or x.element not in (None, BF16) or target.double or prod(op.space) == 1:
        return None
    depth, columns, group = channels * prod(taps), outputs // op.groups, _dot_group(op, x, weights)
    tile = choose_tile(_TYPICAL_SIDE**2, depth // group, columns, target)
    direct = op.groups * ceil_div(columns, tile.width) * tile.cycles(depth // group) / tile.rows * _DIRECT_PENALTY
    problems = winograd_problems(op.windows, (x.shape[0], *op.space), op.groups, channels, columns)
    costs = {problem: _cycles_per_pixel(problem) for problem in problems}
    best = min((problem for problem in costs if costs[problem] < direct), key=costs.__getitem__, default=None)
    if best is None:
        return None
    schedules = [best, best._replace(in_task=True)] if best.chunk(target) and not target.any_size else [best]
    return min(schedules, key=lambda problem: _cycles(problem.work(target)))


def _cycles_per_pixel(problem: Problem) -> float:
    """In a large batch of maps of a typical size. On average, half of a map's last patch hangs over its edge."""
    typical = problem._replace(shape=(1024, 1, 1))
    work = typical.work(current_target())
    per_patch = problem.groups * (work.preparation + work.panels * work.product) * work.tiles / 1024
    patches = prod((_TYPICAL_SIDE + (f.outputs - 1) / 2) / f.outputs for f in (problem.down, problem.across))
    return per_patch * patches / _TYPICAL_SIDE**2 + folding_cycles(problem.windows, typical) / 1024


def _direct(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    x = widened(x)
    if x.shape[1] >= NARROW and x.order != channels_last(x.ndim):
        x = pixelwise(x)
    patches, depth = windows_of(x, op.windows, op.space, op.groups)
    return contract(*_operands(op, patches, widened(weights), depth), batch_rank=1)


def _skipping(share: float, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    patches, depth = windows_of(pixelwise(x), op.windows, op.space, op.groups)
    a, b = _operands(op, patches, weights, depth)
    panels = as_panels(b, 1, choose_chunk(*b.shape[-2:], current_target()).width)
    return SkippingProduct(1, len(depth), b.shape[-1], density=share)(a, panels)


def _exchanged(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    """x Wᵀ as (W xᵀ)ᵀ, which packs a small batch and reads the weights where the update left them."""
    return dense(contract(weights, x.transpose(1, 0), batch_rank=0).transpose(1, 0))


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


def _dotted(group: int, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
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


def _cycles(work: Work) -> float:
    packing = work.batches * work.panels * work.weights * _PACKING_CYCLES
    return best_cut(work, _NOMINAL_THREADS)[0] + packing * learning.get()


def _winograd(problem: Problem, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    filterings = down, across = problem.down, problem.across
    x, pads = unstrided(x, op.windows, problem)
    weights = folded(weights, op.windows, (0, 0), (down.taps, across.taps))
    taps = weights.reshape(problem.groups, problem.columns, problem.channels, down.taps, across.taps)
    panels = as_panels(taps.transpose(0, 2, 3, 4, 1), 1, problem.tile(current_target()).width)
    panels = panels.reshape(*panels.shape[:2], *taps.shape[2:], panels.shape[-1])
    transform = filter_matrix(down)
    if not problem.in_task:
        transform = Filters(filterings)(panels, transform)
    return Winograd(problem, pads)(x, outside(x, 0), panels, transform)
