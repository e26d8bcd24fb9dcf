"""Choosing an algorithm for each convolution.

Winograd's algorithm rounds in a way of its own, so it is chosen for the layer, whatever the input's size. All other
algorithms add the same terms in the same order, and so the choice among them may go by the size at hand.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from math import prod, sqrt
from operator import index

from caffelite.engine.cpu.density import density
from caffelite.engine.cpu.dilation import in_parts, unpadded_parts
from caffelite.engine.cpu.folding import folded, folding_cycles, unstrided, winograd_problems
from caffelite.engine.cpu.packing import (
    FEW_CHANNELS,
    as_panels,
    contract,
    contract_groups,
    dense,
    filter_matrix,
    outside,
    pixelwise,
    windows_of,
)
from caffelite.engine.cpu.planning import Candidate, Planning
from caffelite.engine.cpu.primitives import FewRowProduct, Filters, SkippingProduct, Stencil, Winograd
from caffelite.ir.dtypes import BF16, F32, F64, FLOAT, UINT8
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.assembly import concatenate, pad
from caffelite.ir.ops.convolution import Convolution
from caffelite.ir.ops.named_axes import rearrange
from caffelite.ir.ops.narrowing import in_type_of_input, widened
from caffelite.ir.ops.pointwise import affine
from caffelite.ir.ops.reductions import IDENTITIES
from caffelite.ir.sizes import ceil_div, fixed, hint, is_symbolic
from caffelite.ir.tensor import Shape, Tensor, channels_last, plain
from caffelite.ir.window import Window
from caffelite.kernels import few_rows
from caffelite.kernels.cutting import Work, cycles_for
from caffelite.kernels.machine import Machine
from caffelite.kernels.product import product_work
from caffelite.kernels.skipping import choose_chunk, skipping_work
from caffelite.kernels.stencil import FEWEST_CHANNELS, MOST_TAPS
from caffelite.kernels.tile import best_tile, fitted
from caffelite.kernels.winograd import Problem

_SHALLOW = 24  # channels, below which a product is too short for skipping to pay
_WORTH_PADDING = 18  # steps in depth that dot products must save, to pay for a copy with padded channels
_SIDE_TIMES_CHANNELS = 3000  # nets double their channels as they halve their maps
_TYPICAL_SIDES = 11, 56
_TYPICAL_PATCHES = 1024
_PRICE_OF_ERROR = 0.015  # so that of two about equal algorithms the more accurate wins
_DOT_PRODUCT_CYCLES = 1.2  # against an FMA's, with the padded copy of the input that it needs
_USUAL_SKIPPING = 0.8  # what skipping a rectifier's zeros leaves of the time of direct sums
_PIECE = 1 << 21  # weights
_WHOLE_PANELS = 384  # columns, which panels of any width divide

Algorithm = Callable[[Machine, Convolution, Tensor, Tensor], Tensor]


def convolve(lower: Lowering[Planning], op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    return in_type_of_input(partial(_convolve, lower.context, op), x, weights)


def _convolve(planning: Planning, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    machine = planning.machine
    if _is_stencil(machine, op, x, weights):
        return over_channels("sum", x, op.windows, op.space, _diagonals(widened(weights)))
    if _streams(machine, op, weights) and not planning.learning and x.shape[0] <= few_rows.MOST_ROWS:
        return _few_rows(machine, x, weights)
    if problem := _winograd_problem(planning, op, x, weights):
        return _winograd(problem, machine, op, x, weights)
    if x.dtype == FLOAT and not planning.learning and (parts := unpadded_parts(op, x)):
        return in_parts(parts, partial(_direct_sums, planning), op, pixelwise(x), weights)
    return _direct_sums(planning, op, x, weights)


def _is_stencil(machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> bool:
    """Whether it is depthwise, or its groups are so narrow that several share a vector, as in ResNeXt and RegNet."""
    outputs, channels, *_ = weights.shape
    narrow = channels == 1 or (x.dtype == FLOAT and op.groups > 1 and machine.lanes % (2 * channels) == 0)
    return narrow and outputs == channels * op.groups and fits_stencil(x, op.windows)


def _diagonals(weights: Tensor) -> Tensor:
    """As (y, x, turn, channel). In turn t, channel c of a group meets its weight for output c + t + 1, cyclically."""
    outputs, group, height, width = weights.shape
    matrices = rearrange(weights, "(g k) c h w -> h w g c k", k=group)
    if group > 1:  # reading rows of 2 group numbers as rows of one more shifts each by its own number
        doubled = rearrange(concatenate([matrices, matrices], 4), "h w g c k -> h w g (c k)")
        rows = pad(doubled, 3, [0], [group * (2 * group + 1)]).reshape(*matrices.shape[:4], 2 * group + 1)
        matrices = rows[..., 1 : group + 1]
    return dense(rearrange(matrices, "h w g c turn -> h w turn g c")).reshape(height, width, group, outputs)


def _direct_sums(planning: Planning, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    machine = planning.machine
    algorithm = planning.choose(op, (x, weights), _direct_candidates(planning, op, x, weights))
    if planning.learning and _streams(machine, op, weights) and algorithm is not _exchanged:
        return _in_pieces(algorithm, machine, op, x, weights)
    return algorithm(machine, op, x, weights)


def _in_pieces(algorithm: Algorithm, machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    """An inner product that packs its weights a piece at a time, each into the memory of the last."""
    outputs, channels = weights.shape
    step = ceil_div(_PIECE // channels + 1, _WHOLE_PANELS) * _WHOLE_PANELS
    return concatenate([algorithm(machine, op, x, weights[at : at + step]) for at in range(0, outputs, step)], 1)


def _streams(machine: Machine, op: Convolution, weights: Tensor) -> bool:
    """Whether it is an inner product whose weights come from memory each time."""
    return not op.windows and op.groups == 1 and weights.count > 8 * machine.caches.room


def _direct_candidates(
    planning: Planning, op: Convolution, x: Tensor, weights: Tensor
) -> Iterator[Candidate[Algorithm]]:
    (outputs, channels, *taps), machine = weights.shape, planning.machine
    rows, columns, group = x.shape[0] * prod(op.space), outputs // op.groups, _dot_group(machine, op, x, weights)
    depth = ceil_div(channels, group) * prod(taps)
    run = ceil_div(channels, group) if x.shape[1] >= FEW_CHANNELS or not taps or group > 1 else taps[-1]
    tile = fitted(best_tile(depth, columns, machine), rows, depth, machine)
    work = product_work(op.groups, rows, depth, run, columns, tile, machine)
    yield Candidate("product", _cycles(planning, work), partial(_dotted, group) if group > 1 else _direct)

    if x.dtype == FLOAT and channels >= _SHALLOW and (share := density(x)) < 1:
        work = skipping_work(op.groups, rows, depth, channels, columns, share, machine)
        yield Candidate("skipping product", _cycles(planning, work), partial(_skipping, share))

    exchangeable = x.dtype == FLOAT and weights.order == plain(2) and not is_symbolic(rows)
    if planning.learning and _streams(machine, op, weights) and exchangeable:
        tile = fitted(best_tile(depth, hint(rows), machine), outputs, depth, machine)
        work = product_work(1, outputs, depth, depth, hint(rows), tile, machine)
        yield Candidate("exchanged product", _cycles(planning, work), _exchanged)


def _winograd_problem(planning: Planning, op: Convolution, x: Tensor, weights: Tensor) -> Problem | None:
    """How Winograd's algorithm would take the convolution, if it beats direct sums."""
    (outputs, channels, *taps), machine = weights.shape, planning.machine
    # Only with bf16 may another way of rounding stand in: the other types are there to show what a device would get.
    if op.direct or x.dtype not in (FLOAT, BF16) or machine.target.dtype == F64:
        return None
    if any(size == 1 and window.size > 1 for size, window in zip(op.space, op.windows, strict=True)):
        return None  # a patch would mostly hang over; a length of 1 is under a guard anyway
    depth, columns = channels * prod(taps) // _dot_group(machine, op, x, weights), outputs // op.groups
    problems = winograd_problems(op.windows, (x.shape[0], *op.space), op.groups, channels, columns)
    if not problems:
        return None
    tile = best_tile(depth, columns, machine)
    direct = op.groups * ceil_div(columns, tile.width) * tile.cycles(depth, machine) / tile.rows
    if x.dtype != FLOAT:
        direct *= _DOT_PRODUCT_CYCLES
    elif channels >= _SHALLOW:
        direct *= _USUAL_SKIPPING
    candidates: list[Candidate[Problem | None]] = [Candidate("direct sums", direct, None)]
    candidates += [Candidate(f"winograd {p.name}", _cycles_per_pixel(_typical(p), machine), p) for p in problems]
    best = planning.choose(op, (x, weights), candidates)
    return best and planning.choose(op, (x, weights), _schedules(planning, best))


def _schedules(planning: Planning, problem: Problem) -> Iterator[Candidate[Problem]]:
    """The ways of running one of Winograd's algorithms, all of which give the same bits."""
    machine, (images, *sides) = planning.machine, problem.shape
    variants = {"filters transformed once": problem}
    if problem.chunk(machine):
        variants["filters transformed in the task"] = problem._replace(in_task=True, slim=True)
    if problem.panels(machine) < machine.threads and not is_symbolic(prod(problem.shape)):
        variants["slim panels"] = problem._replace(slim=True)
    # Transformed filters cost far more on a small map than they save on a large one. So a side that varies is small.
    sides = [min(hint(side), round(_typical_side(problem))) if is_symbolic(side) else side for side in sides]
    for name, variant in variants.items():
        yield Candidate(name, _cycles(planning, variant._replace(shape=(images, *sides)).work(machine)), variant)


def _typical_side(problem: Problem) -> float:
    least, most = _TYPICAL_SIDES
    return min(max(_SIDE_TIMES_CHANNELS / sqrt(problem.channels * problem.columns), least), most)


def _typical(problem: Problem) -> Problem:
    """The problem with many patches, and without anything that depends on the input's size."""
    down, across = (Window(window.size, window.stride) for window in problem.windows)
    return problem._replace(windows=(down, across), shape=(_TYPICAL_PATCHES, 1, 1))


@lru_cache(maxsize=1024)
def _cycles_per_pixel(problem: Problem, machine: Machine) -> float:
    """For one image, of a size that is typical of a layer with these channels."""
    side, work = _typical_side(problem), problem.work(machine)
    per_patch = (work.preparation + work.panels * work.product) * work.tiles / _TYPICAL_PATCHES
    patches = prod((side + (f.outputs - 1) / 2) / f.outputs for f in (problem.down, problem.across))  # half hangs over
    filters = work.panels * work.weights / machine.lanes * machine.costs.filter_transform
    folding = folding_cycles(problem, machine.costs) / _TYPICAL_PATCHES
    cycles = problem.groups * (per_patch * patches + filters) / side**2 + folding
    return cycles * (1 + _PRICE_OF_ERROR * problem.down.error_gain * problem.across.error_gain)


def _cycles(planning: Planning, work: Work) -> float:
    packing = work.batches * work.panels * work.weights * planning.machine.costs.packing if planning.learning else 0
    return cycles_for(work, planning.machine) + packing


def _few_rows(machine: Machine, x: Tensor, weights: Tensor) -> Tensor:
    outputs = weights.shape[0]
    width = few_rows.panel_width(outputs, (F32 if weights.dtype == FLOAT else weights.dtype).itemsize, machine)
    panels = as_panels(weights.transpose(1, 0), 0, width)
    return FewRowProduct(fixed(x.shape[0]), outputs)(x, panels.reshape(*panels.shape[1:]))


def _direct(machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    x = widened(x)
    if x.shape[1] >= FEW_CHANNELS and x.order != channels_last(x.ndim):
        x = pixelwise(x)
    patches, depth = windows_of(x, op.windows, op.space, op.groups)
    return contract(machine, *_operands(op, patches, widened(weights), depth), batch_rank=1)


def _skipping(share: float, machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    patches, depth = windows_of(pixelwise(x), op.windows, op.space, op.groups)
    a, b = _operands(op, patches, weights, depth)
    panels = as_panels(b, 1, choose_chunk(*b.shape[-2:], machine).width)
    return SkippingProduct(1, len(depth), b.shape[-1], density=share)(a, panels)


def _exchanged(machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    """x Wᵀ as (W xᵀ)ᵀ, which packs a small batch and reads the weights where the update left them."""
    return dense(contract(machine, weights, x.transpose(1, 0), batch_rank=0).transpose(1, 0))


def _operands(op: Convolution, patches: Tensor, weights: Tensor, depth: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The two sides of the product, with the weights' axes `depth` as its depth."""
    rank, (outputs, *kernel) = weights.ndim, weights.shape
    a = patches.transpose(1, 0, *range(3, 1 + rank), *(2 if axis == 1 else axis - 1 + rank for axis in depth))
    return a, weights.reshape(op.groups, outputs // op.groups, *kernel).transpose(0, *(axis + 1 for axis in depth), 1)


def _dot_group(machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> int:
    """How many channels a dot-product instruction takes at once, or 1 if none will be used."""
    if (UINT8 if x.dtype.bias else x.dtype) not in machine.target.dots:
        return 1
    group, (_, channels, *taps) = 4 // x.dtype.itemsize, weights.shape
    saved = (channels - ceil_div(channels, group)) * prod(taps)
    return group if channels % group == 0 or (op.groups == 1 and saved >= _WORTH_PADDING) else 1


def _dotted(group: int, machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    channels = ceil_div(weights.shape[1], group) * group
    x, weights = pixelwise(pad(x, 1, [0], [channels * op.groups])), pad(weights, 1, [0], [channels])
    patches, _ = windows_of(x, op.windows, op.space, op.groups)
    a, b = _operands(op, patches, weights, [*range(2, x.ndim), 1])
    y = contract_groups(machine, a[..., ::group], b, group)
    if x.dtype.bias:
        return affine(y, shift=weights.sum(range(1, x.ndim)).reshape(y.shape[1]).aligned(1, y.ndim) * -x.dtype.bias)
    return y


def fits_stencil(x: Tensor, windows: Sequence[Window]) -> bool:
    return len(windows) == 2 and x.shape[1] >= FEWEST_CHANNELS and prod(w.size for w in windows) <= MOST_TAPS


def unrolled(windows: Sequence[Window]) -> tuple[Window, Window]:
    """Two windows that a stencil can unroll: their numbers are plain ints."""
    down, across = (Window(*map(index, window)) for window in windows)
    return down, across


def over_channels(kind: str, x: Tensor, windows: Sequence[Window], space: Shape, *weights: Tensor) -> Tensor:
    return Stencil(kind, unrolled(windows), space)(pixelwise(x), outside(x, IDENTITIES[kind]), *weights)


def _winograd(problem: Problem, machine: Machine, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    filterings = down, across = problem.down, problem.across
    x, pads = unstrided(x, problem)
    weights = folded(weights, op.windows, (0, 0), (down.taps, across.taps))
    taps = rearrange(weights, "(g k) c h w -> g c h w k", g=problem.groups)
    panels = as_panels(taps, 1, problem.tile(machine).width)
    panels = panels.reshape(*panels.shape[:2], *taps.shape[1:4], panels.shape[-1])
    transform = filter_matrix(down)
    if not problem.in_task:
        transform = Filters(filterings)(panels, transform)
    return Winograd(problem, pads)(x, outside(x, 0), panels, transform)
