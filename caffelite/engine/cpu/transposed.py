"""Transposed convolution, as ordinary ones."""

import itertools
from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from operator import mul

from caffelite.engine.cpu.packing import FEW_CHANNELS, dense
from caffelite.engine.cpu.planning import Planning
from caffelite.engine.cpu.primitives import Copy
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.assembly import Range, Ranges, Slice, assemble, pad, whole
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, transposed_in_type_of_input
from caffelite.ir.sizes import ceil_div, fixed
from caffelite.ir.tensor import Tensor, plain
from caffelite.ir.window import Window

_MOST_PHASES = 9
"""Beyond this, a kernel call for each phase of a stride costs more than moving the result once."""


def convolve_transposed(lower: Lowering[Planning], op: TransposedConvolution, x: Tensor, weights: Tensor) -> Tensor:
    return transposed_in_type_of_input(partial(_phase_by_phase, lower, op), op.groups, x, weights)


def _phase_by_phase(lower: Lowering[Planning], op: TransposedConvolution, x: Tensor, weights: Tensor) -> Tensor:
    """Cells that are a whole stride apart meet the same taps. So each such phase is a convolution at stride 1."""
    inputs, columns, *taps = weights.shape
    grouped = weights.reshape(op.groups, inputs // op.groups, columns, *taps)
    swapped = grouped.transpose(0, 2, 1, *range(3, grouped.ndim))
    shape = op.result_shape(x, weights)
    # Filling up uneven phases with zero weights would carry a NaN beyond its windows.
    even = all(w.dilation == 1 and w.size % w.stride == 0 for w in op.windows)
    if even and prod(w.stride for w in op.windows) > _MOST_PHASES:
        return _phases_as_channels(lower, op, x, swapped)
    parts: list[tuple[Ranges, Tensor]] = []
    for phase in itertools.product(*map(_phases, op.windows, op.space)):
        cells, chosen, windows = zip(*phase, strict=True) if phase else ((), (), ())
        kernel = Slice((*whole(swapped.shape[:3]), *chosen))(swapped)
        kernel = kernel.reshape(op.groups * columns, inputs // op.groups, *kernel.shape[3:])
        part = lower(Convolution(windows, tuple(cell.length for cell in cells), op.groups, op.direct), x, kernel)
        parts.append(((*whole(shape[:2]), *cells), part))
    return assemble(shape, parts)


def _phases_as_channels(lower: Lowering[Planning], op: TransposedConvolution, x: Tensor, swapped: Tensor) -> Tensor:
    """One convolution whose pixels are unfolded into blocks of a stride's size."""
    groups, columns, inputs, *_ = swapped.shape
    rank, strides = len(op.windows), [w.stride for w in op.windows]
    taps = [w.size // w.stride for w in op.windows]
    blocks = tuple(ceil_div(size + w.pad, w.stride) for w, size in zip(op.windows, op.space, strict=True))

    kernel = swapped.reshape(groups, columns, inputs, *itertools.chain(*zip(taps, strides, strict=True)))
    kernel = kernel.transpose(0, *range(4, kernel.ndim, 2), 1, 2, *range(3, kernel.ndim, 2))
    flipped = dense(kernel[(..., *[slice(None, None, -1)] * rank)])
    kernel = flipped.reshape(groups * prod(strides) * columns, inputs, *taps)
    y = lower(Convolution(tuple(Window(n, pad=n - 1) for n in taps), blocks, groups, op.direct), x, kernel)

    y = y.reshape(x.shape[0], groups, *strides, columns, *blocks)
    y = y.transpose(0, 1, 2 + rank, *(axis for a in range(rank) for axis in (3 + rank + a, 2 + a)))
    y = Copy((0, *range(3, y.ndim), 1, 2) if columns >= FEW_CHANNELS else plain(y.ndim))(y)
    y = y.reshape(x.shape[0], groups * columns, *map(mul, blocks, strides))
    return pad(y, 2, [-w.pad for w in op.windows], op.space)


def _phases(window: Window, size: int) -> Iterator[tuple[Range, Range, Window]]:
    """Each phase of an axis: its cells, the taps that reach them from last to first, and their window."""
    stride, dilation = window.stride, window.dilation
    period = stride // gcd(stride, dilation)
    for first in range(stride if size >= stride else fixed(size)):
        reaching = (t for t in range(min(period, window.size)) if (first + window.pad - t * dilation) % stride == 0)
        taps = range(next(reaching, window.size), window.size, period)[::-1]
        lead = (taps[0] * dilation - first - window.pad) // stride if taps else 0
        cells = Range(first, ceil_div(size - first, stride), stride)
        yield cells, Range(taps.start, len(taps), taps.step), Window(len(taps), 1, period * dilation // stride, lead)
