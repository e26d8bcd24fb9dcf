"""Leaving out the taps of a dilated convolution that fall on padding, as most do in DeepLab's pyramid.

The result is cut into parts, in each of which the same taps lie inside the input. Each part is then a convolution with
a smaller kernel and no padding. It adds the same terms in the same order, but for zeros.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, product
from math import prod
from typing import NamedTuple

from caffelite.ir.ops.assembly import Range, Slice, assemble, whole
from caffelite.ir.ops.convolution import Convolution
from caffelite.ir.sizes import is_symbolic
from caffelite.ir.tensor import Tensor
from caffelite.ir.window import Window

_MOST_INSIDE = 0.85  # of the taps, on each axis. With more, the cut costs what it saves
_FAR_INSIDE = 8  # times the pad. An axis this long has too few taps on padding to be worth counting
_MOST_PARTS = 9  # each has its own packed weights


class Stretch(NamedTuple):
    """Neighbouring outputs along one axis, and the taps of theirs that lie inside the input."""

    outputs: Range
    taps: Range


Part = tuple[Stretch, ...]


def unpadded_parts(op: Convolution, x: Tensor) -> list[Part]:
    """The parts of the result, or none if the convolution is better left whole."""
    numbers = [*x.shape[2:], *(number for window in op.windows for number in window)]
    if any(map(is_symbolic, numbers)):
        return []
    if all(w.dilation == 1 or size > _FAR_INSIDE * w.pad for w, size in zip(op.windows, x.shape[2:], strict=True)):
        return []
    axes = [_stretches(*axis) for axis in zip(op.windows, x.shape[2:], op.space, strict=True)]
    inside = prod(sum(s.outputs.length * s.taps.length for s in axis) for axis in axes)
    pays = inside <= _MOST_INSIDE ** len(axes) * prod(op.space) * prod(window.size for window in op.windows)
    return list(product(*axes)) if pays and prod(map(len, axes)) <= _MOST_PARTS else []


def _stretches(window: Window, size: int, outputs: int) -> list[Stretch]:
    """None, if some window lies wholly on padding."""

    def inside(output: int) -> list[int]:
        first = output * window.stride - window.pad
        return [tap for tap in range(window.size) if 0 <= first + tap * window.dilation < size]

    runs = [(list(run), taps) for taps, run in groupby(range(outputs), inside)]
    if not all(taps for _, taps in runs):
        return []
    return [Stretch(Range(run[0], len(run)), Range(taps[0], len(taps))) for run, taps in runs]


def in_parts(
    parts: list[Part],
    convolve: Callable[[Convolution, Tensor, Tensor], Tensor],
    op: Convolution,
    x: Tensor,
    weights: Tensor,
) -> Tensor:
    shape, pieces = op.result_shape(x, weights), []
    for part in parts:
        windows, cells = [], []
        for window, (outputs, taps) in zip(op.windows, part, strict=True):
            windows.append(window._replace(size=taps.length, pad=0))
            first = outputs.start * window.stride + taps.start * window.dilation - window.pad
            cells.append(Range(first, windows[-1].reach(outputs.length)))
        smaller = replace(op, windows=tuple(windows), space=tuple(s.outputs.length for s in part))
        kernel = Slice((*whole(weights.shape[:2]), *(s.taps for s in part)))(weights)
        y = convolve(smaller, Slice((*whole(x.shape[:2]), *cells))(x), kernel)
        pieces.append(((*whole(shape[:2]), *(s.outputs for s in part)), y))
    return assemble(shape, pieces)
