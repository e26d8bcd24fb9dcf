"""Choosing an algorithm for each convolution, and laying out its operands.

Packing and transforming weights is graph like any other, done once if they stay and in each pass if they learn.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import gcd, prod
from operator import mul

import numpy as np

from caffelite.engine.cpu.primitives import Copy, Product, SparseProduct, Stencil, Winograd
from caffelite.engine.ops.convolution import Convolution, TransposedConvolution, WeightGradient
from caffelite.engine.ops.leaves import constant, full
from caffelite.engine.ops.pointwise import apply, where
from caffelite.engine.ops.reductions import Reduce
from caffelite.engine.ops.views import Ranges, Slice, ViewOp, assemble, concatenate, pad, slide
from caffelite.engine.tensor import Shape, Tensor, channels_last, plain
from caffelite.jit import current_target
from caffelite.kernels import sparse
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Work, best_cut
from caffelite.kernels.paired import pairs
from caffelite.kernels.product import product_work
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.stencil import MOST_TAPS
from caffelite.kernels.tile import choose_tile
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Window
from caffelite.kernels.winograd import Problem

_NARROW = 8
"""With fewer channels than this, as in a photo, a pixel is too short a run and the planes are read where they lie."""
_FOLDING_CYCLES = 1.0
_SHALLOW = 24
_MOST_PHASES = 9
"""Beyond this, a kernel call for each phase of a stride costs more than moving the result once."""
_NOMINAL_THREADS = 2
"""Algorithms round differently, so their choice must not depend on the real number of threads."""


def convolve(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    outputs, channels, *taps = weights.shape
    if not x.count or not weights.count:
        return full(op.result_shape(x, weights), 0)
    if channels == 1 and outputs == op.groups and fits_stencil(x, op.windows):
        return over_channels("sum", x, op.windows, op.space, _dense(weights.reshape(outputs, *taps).transpose(1, 2, 0)))
    if not taps and op.groups == 1 and x.shape[0] <= sparse.MOST_ROWS and weights.count > 8 * L2_FLOATS:
        panels = _panels(weights.transpose(1, 0), 0, sparse.sparse_width(outputs))
        return SparseProduct(outputs)(x, panels.reshape(*panels.shape[1:]))
    run = channels if x.shape[1] >= _NARROW or not taps else taps[-1]
    direct = _direct_cycles(op.groups, x.shape[0] * prod(op.space), channels * prod(taps), run, outputs // op.groups)
    if problem := _winograd_problem(op, x, weights, min(direct.values())):
        return _winograd(problem, op, x, weights)
    if x.shape[1] >= _NARROW and x.order != channels_last(x.ndim):
        x = pixelwise(x)
    patches, depth = _patches(x, op.windows, op.space, op.groups)
    a = patches.transpose(
        1, 0, *range(3, 1 + x.ndim), *(axis + 1 if axis == 1 else axis - 1 + x.ndim for axis in depth)
    )
    b = weights.reshape(op.groups, outputs // op.groups, channels, *taps).transpose(0, *(axis + 1 for axis in depth), 1)
    return _contract(a, b, batch_rank=1, paired=min(direct, key=direct.__getitem__))


def convolve_transposed(op: TransposedConvolution, x: Tensor, weights: Tensor) -> Tensor:
    """Cells that are a whole stride apart meet the same taps. So each such phase is a convolution at stride 1."""
    inputs, columns, *taps = weights.shape
    grouped = weights.reshape(op.groups, inputs // op.groups, columns, *taps)
    swapped = grouped.transpose(0, 2, 1, *range(3, grouped.ndim))
    shape = op.result_shape(x, weights)
    if prod(w.stride for w in op.windows) > _MOST_PHASES and all(w.dilation == 1 for w in op.windows):
        return _phases_as_channels(op, x, swapped)
    parts: list[tuple[Ranges, Tensor]] = []
    for phase in itertools.product(*map(_phases, op.windows, op.space)):
        cells, chosen, windows = zip(*phase, strict=True) if phase else ((), (), ())
        kernel = Slice((*map(range, swapped.shape[:3]), *chosen))(swapped)
        kernel = kernel.reshape(op.groups * columns, inputs // op.groups, *kernel.shape[3:])
        part = convolve(Convolution(windows, tuple(map(len, cells)), op.groups), x, kernel)
        parts.append(((*map(range, shape[:2]), *cells), part))
    return assemble(shape, parts)


def _phases_as_channels(op: TransposedConvolution, x: Tensor, swapped: Tensor) -> Tensor:
    """One convolution whose pixels are unfolded into blocks of a stride's size."""
    groups, columns, inputs, *_ = swapped.shape
    rank, strides = len(op.windows), [w.stride for w in op.windows]
    taps = [ceil_div(w.size, w.stride) for w in op.windows]
    blocks = tuple(ceil_div(size + w.pad, w.stride) for w, size in zip(op.windows, op.space, strict=True))

    kernel = pad(swapped, 3, [0] * rank, list(map(mul, taps, strides)))
    kernel = kernel.reshape(groups, columns, inputs, *itertools.chain(*zip(taps, strides, strict=True)))
    kernel = kernel.transpose(0, *range(4, kernel.ndim, 2), 1, 2, *range(3, kernel.ndim, 2))
    kernel = _dense(kernel[(..., *[slice(None, None, -1)] * rank)]).reshape(
        groups * prod(strides) * columns, inputs, *taps
    )
    y = convolve(Convolution(tuple(Window(n, pad=n - 1) for n in taps), blocks, groups), x, kernel)

    y = y.reshape(x.shape[0], groups, *strides, columns, *blocks)
    y = y.transpose(0, 1, 2 + rank, *(axis for a in range(rank) for axis in (3 + rank + a, 2 + a)))
    y = Copy((0, *range(3, y.ndim), 1, 2) if columns >= _NARROW else plain(y.ndim))(y)
    y = y.reshape(x.shape[0], groups * columns, *map(mul, blocks, strides))
    return pad(y, 2, [-w.pad for w in op.windows], op.space)


def _phases(window: Window, size: int) -> Iterator[tuple[range, range, Window]]:
    """Each phase of an axis: its cells, the taps that reach them from last to first, and their window."""
    stride, dilation = window.stride, window.dilation
    period = stride // gcd(stride, dilation)
    for first in range(min(stride, size)):
        reaching = (t for t in range(min(period, window.size)) if (first + window.pad - t * dilation) % stride == 0)
        taps = range(next(reaching, window.size), window.size, period)[::-1]
        lead = (taps[0] * dilation - first - window.pad) // stride if taps else 0
        yield range(first, size, stride), taps, Window(len(taps), 1, period * dilation // stride, lead)


def weight_gradient(op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    """A product whose depth is all pixels. If that is too deep for the cache, parts of the batch are summed."""
    shape = outputs, channels, *taps = op.result_shape(x, dy)
    images, _, *space = dy.shape
    if not x.count or not dy.count:
        return full(shape, 0)
    if not space and op.groups == 1:
        return _contract(dy.transpose(1, 0), x, batch_rank=0)
    if x.shape[1] >= _NARROW and x.order != channels_last(x.ndim):
        x = pixelwise(x)
    patches, rows = _patches(x, op.windows, tuple(space), op.groups)
    dy = dy if dy.order == channels_last(dy.ndim) else pixelwise(dy)
    if channels == 1 and outputs == op.groups:
        terms = patches.reshape(*dy.shape, *taps) * dy.aligned(0, dy.ndim + len(taps))
        return _dense(terms.sum(range(2, dy.ndim)).sum([0]).reshape(*shape))

    columns, pixels = outputs // op.groups, list(range(4, 4 + len(space)))
    depth = max(L2_FLOATS // (2 * (channels + min(columns, 64))), prod(taps) * channels)
    together = max(n for n in range(1, images + 1) if images % n == 0 and (n == 1 or n * prod(space) <= depth))
    chunks = images // together
    a = patches.reshape(chunks, together, *patches.shape[1:])
    a = a.transpose(0, 2, *(3 if axis == 1 else axis + x.ndim for axis in rows), 1, *pixels)
    b = dy.reshape(chunks, together, op.groups, columns, *space).transpose(0, 2, 1, *pixels, 3)
    partial = _contract(a, b, batch_rank=2)
    total = partial.reshape(partial.shape[0], chunks, outputs, *partial.shape[2:]).sum([1])
    places = {axis: 2 + number if number else 0 for number, axis in enumerate(rows)}
    return _dense(total.transpose(1, 2, *(places[axis] for axis in range(1, x.ndim))).reshape(*shape))


def fits_stencil(x: Tensor, windows: Sequence[Window]) -> bool:
    return len(windows) == 2 and x.shape[1] >= 4 and prod(window.size for window in windows) <= MOST_TAPS


def over_channels(fold: str, x: Tensor, windows: Sequence[Window], space: Shape, *weights: Tensor) -> Tensor:
    down, across = windows
    return Stencil(fold, (down, across), space)(pixelwise(x), constant(np.full(x.shape[1], FOLDS[fold][0])), *weights)


def pixelwise(x: Tensor) -> Tensor:
    """x with each pixel's channels next to each other."""
    order = channels_last(x.ndim)
    whole = x.inputs[0] if isinstance(x.op, Slice) and x.op.ranges[1].step == 1 else x
    return x if whole.order == order and not isinstance(whole.op, ViewOp) else Copy(order)(x)


def _dense(x: Tensor) -> Tensor:
    return Copy(plain(x.ndim))(x)


def _patches(x: Tensor, windows: Sequence[Window], space: Shape, groups: int) -> tuple[Tensor, list[int]]:
    """x as (image, group, channel, *space, *taps), and a kernel's axes (1 and up) in the order that they lie in x."""
    taps = slide(x, windows, space)
    patches = taps.reshape(x.shape[0], groups, x.shape[1] // groups, *taps.shape[2:])
    spatial = list(range(2, x.ndim))
    return patches, [1, *spatial] if x.shape[1] < _NARROW else [*spatial, 1]


def _panels(b: Tensor, batch_rank: int, width: int) -> Tensor:
    """b (*batch, *depth, columns) as (batch, panel, depth, width)."""
    *outer, columns = b.shape
    count = ceil_div(columns, width)
    split = pad(b, len(outer), [0], [count * width]).reshape(*outer, count, width)
    packed = _dense(split.transpose(*range(batch_rank), len(outer), *range(batch_rank, len(outer)), len(outer) + 1))
    return packed.reshape(prod(outer[:batch_rank]), count, prod(outer[batch_rank:]), width)


def _balanced(panels: Tensor) -> Tensor:
    """Panels (..., depth, width) as `kernels.paired` takes them: columns scaled, with their terms and factors."""
    axis, end = panels.ndim - 2, 2 * pairs(panels.shape[-2])
    factor = apply("binade", abs(panels).mean([axis]))
    scaled = panels * where(factor, 1 / factor, 0)
    term = -(scaled[..., :end:2, :] * scaled[..., 1:end:2, :]).sum([axis])
    return concatenate([scaled, term, factor], axis)


def _pairings(depth: int) -> tuple[bool, ...]:
    return (False, True) if current_target().spare_adders and depth >= _SHALLOW else (False,)


def _cycles(work: Work) -> float:
    return best_cut(work, _NOMINAL_THREADS)[0]


def _direct_cycles(batches: int, rows: int, depth: int, run: int, columns: int) -> dict[bool, float]:
    """The cost of a product, unpaired and perhaps paired."""
    target = current_target()
    tiles = [choose_tile(rows, depth, columns, paired, target) for paired in _pairings(depth)]
    return {tile.paired: _cycles(product_work(batches, rows, depth, run, columns, tile)) for tile in tiles}


def _contract(a: Tensor, b: Tensor, batch_rank: int, *, paired: bool = False) -> Tensor:
    """a (*batch, *rows, *depth) times b (*batch, *depth, columns), as in `Product`."""
    target, columns = current_target(), b.shape[-1]
    panels = _panels(b, batch_rank, choose_tile(1, prod(b.shape[batch_rank:-1]), columns, paired, target).width)
    return Product(batch_rank, b.ndim - batch_rank - 1, columns, paired)(a, _balanced(panels) if paired else panels)


def _winograd_problem(op: Convolution, x: Tensor, weights: Tensor, to_beat: float) -> Problem | None:
    """The Winograd algorithm that the cost model expects to be fastest, if it takes fewer cycles than `to_beat`."""
    if len(op.windows) != 2 or any(window.dilation > 1 for window in op.windows):
        return None
    taps = [ceil_div(window.size, window.stride) for window in op.windows]
    phases = prod(window.stride for window in op.windows)
    channels, columns = weights.shape[1] * phases, weights.shape[0] // op.groups
    if prod(taps) == 1 or channels < _NARROW:
        return None
    problems = [
        Problem(down, across, (x.shape[0], *op.space), op.groups, channels, columns, paired)
        for (down, across), paired in itertools.product(Filtering.choices(*taps), _pairings(channels))
    ]
    to_beat -= _FOLDING_CYCLES * x.count * (phases > 1)
    costs = {problem: _cycles(problem.work(current_target())) for problem in problems}
    return min((problem for problem in problems if costs[problem] < to_beat), key=costs.__getitem__, default=None)


def _folded(x: Tensor, windows: Sequence[Window], before: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """x with each block of a stride's size as one pixel, which turns a strided convolution into a plain one."""
    (a, b), (height, width), (images, channels) = (window.stride for window in windows), sizes, x.shape[:2]
    blocks = pad(x, 2, before, [height * a, width * b]).reshape(images, channels, height, a, width, b)
    pixels = _dense(blocks.transpose(0, 2, 4, 1, 3, 5)).reshape(images, height, width, channels * a * b)
    return pixels.transpose(0, 3, 1, 2)


def _winograd(problem: Problem, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    pads = op.windows[0].pad, op.windows[1].pad
    if any(window.stride > 1 for window in op.windows):
        sizes = problem.down.taps, problem.across.taps
        x = _folded(x, op.windows, pads, [outputs + size - 1 for outputs, size in zip(op.space, sizes, strict=True)])
        weights, pads = _folded(weights, op.windows, (0, 0), sizes), (0, 0)
    groups, channels, taps, target = problem.groups, problem.channels, prod(weights.shape[2:]), current_target()
    width = problem.tile(target).width
    packed = _panels(weights.reshape(groups, problem.columns, channels, taps).transpose(0, 3, 2, 1), 1, width)
    count = packed.shape[1]
    matrix = constant(np.kron(problem.down.filter_matrix(), problem.across.filter_matrix()))
    terms = packed.reshape(groups, count, 1, taps, channels * width) * matrix.aligned(2, 5)
    panels = Reduce("sum", (3,), plain(5))(terms).reshape(groups, count, problem.points, channels, width)
    zeros = constant(np.zeros(x.shape[1]))
    return Winograd(problem, pads)(pixelwise(x), zeros, _balanced(panels) if problem.paired else panels)
