"""Pooling and its gradient. Tensors are (batch, channel, *space), with any number of spatial axes."""

from math import prod

import numpy as np

from caffelite.ir.ops.assembly import pad, slide
from caffelite.ir.ops.leaves import constant, full, positions
from caffelite.ir.ops.pointwise import equal, maximum, minimum, where
from caffelite.ir.ops.reductions import IDENTITIES, LARGEST, Reduce
from caffelite.ir.records import record
from caffelite.ir.sizes import ceil_div, larger, same
from caffelite.ir.tensor import Op, Shape, Tensor
from caffelite.ir.window import Window


def _tap_numbers(windows: tuple[Window, ...]) -> Tensor:
    """Each tap's number in row-major order."""
    sizes = [window.size for window in windows]
    return positions((prod(sizes),), 0).reshape(*sizes)


@record
class Pool(Op):
    """The maximum or the average of each window. An average counts padding, but not what hangs over beyond it."""

    average: bool
    windows: tuple[Window, ...]
    space: Shape
    """The spatial sizes of the result."""
    pads_after: tuple[int, ...]

    @property
    def kind(self) -> str:
        return "sum" if self.average else "max"

    @property
    def is_single(self) -> bool:
        """Whether there is only one window, as in global pooling."""
        return all(outputs == 1 for outputs in self.space)

    def result_shape(self, *inputs: Tensor) -> Shape:
        return *inputs[0].shape[:2], *self.space

    def taps(self, x: Tensor) -> Tensor:
        """x as (batch, channel, *result's space, *taps), padded with a number that changes no result."""
        return slide(x, self.windows, self.space, fill=IDENTITIES[self.kind])

    def shares(self, space: Shape) -> Tensor:
        """The weight of a cell in each window's average, for an input of this size."""
        cells = full((), 1)
        for axis, (window, size, after) in enumerate(zip(self.windows, space, self.pads_after, strict=True)):
            padded, length = window.pad + size + after, constant(window.size)
            if not same(larger(padded, window.reach(self.space[axis])), padded):  # the last windows may hang over
                length = minimum(maximum(constant(padded) - positions(self.space, axis) * window.stride, 1), length)
            cells = cells * length
        return 1 / cells

    def winners(self, x: Tensor, y: Tensor) -> Tensor:
        """For each maximum y, the number of the first tap that has it, in row-major order."""
        taps = self.taps(x)
        candidates = where(equal(taps, y.aligned(0, taps.ndim)), _tap_numbers(self.windows), LARGEST)
        return candidates.min(range(x.ndim, taps.ndim)).reshape(*y.shape)

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        taps = self.taps(x)
        y = Reduce(self.kind, tuple(range(x.ndim, taps.ndim)), short=not self.is_single)(taps)
        y = y.reshape(*self.result_shape(x))
        return y * self.shares(x.shape[2:]) if self.average else y

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        (x,) = inputs
        if self.average:
            return [Unpool(self.windows, x.shape[2:])(dy * self.shares(x.shape[2:]))]
        return [MaxPoolGradient(self)(x, y, dy)]


@record
class MaxPoolGradient(Op):
    """From the pooling's input x, its result y and the gradient of that."""

    pool: Pool

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, y, dy = inputs
        return Unpool(self.pool.windows, x.shape[2:])(dy, self.pool.winners(x, y))


@record
class Unpool(Op):
    """Add each value to all cells of its window or, given `Pool.winners` as a second input, to that cell alone."""

    windows: tuple[Window, ...]
    space: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        return *inputs[0].shape[:2], *self.space

    def decompose(self, *inputs: Tensor) -> Tensor:
        values, *winners = inputs
        if all(outputs == 1 for outputs in values.shape[2:]):
            chosen = where(equal(winners[0], _tap_numbers(self.windows)), values, 0) if winners else values
            padded = chosen.broadcast((*values.shape[:2], *(window.size for window in self.windows)))
        elif all(same(window.size, window.stride) for window in self.windows):
            padded = self._tiled(values, *winners)
        else:
            padded = self._gathered(values, *winners)
        return pad(padded, 2, [-window.pad for window in self.windows], self.space)

    def _tiled(self, values: Tensor, *winners: Tensor) -> Tensor:
        """Where windows lie edge to edge, padded cell q * size + r is tap r of window q. The sizes may vary."""
        items, axes = values.shape[:2], list(zip(values.shape[2:], (w.size for w in self.windows), strict=True))

        def by_cell(x: Tensor) -> Tensor:
            """Axes: batch, (q, 1) for each axis, channel."""
            return x.transpose(0, *range(2, x.ndim), 1).reshape(
                items[0], *(n for q, _ in axes for n in (q, 1)), items[1]
            )

        cells = by_cell(values)
        if winners:
            numbers = _tap_numbers(self.windows).reshape(*(n for _, size in axes for n in (1, size)), 1)
            cells = where(equal(by_cell(*winners), numbers), cells, 0)
        cells = cells.broadcast((items[0], *(n for axis in axes for n in axis), items[1]))
        return cells.reshape(items[0], *map(prod, axes), items[1]).transpose(0, -1, *range(1, values.ndim - 1))

    def _gathered(self, values: Tensor, *winners: Tensor) -> Tensor:
        """Padded cell q * stride + r is tap r + j * stride of window q - j, for the few j that exist."""
        rank = len(self.windows)
        strides = [
            w.stride if outputs > 1 else w.size for w, outputs in zip(self.windows, values.shape[2:], strict=True)
        ]
        overlaps = [ceil_div(w.size, stride) for w, stride in zip(self.windows, strides, strict=True)]
        quotients = tuple(
            ceil_div(size + w.pad, s) for size, w, s in zip(self.space, self.windows, strides, strict=True)
        )

        def by_cell(x: Tensor) -> Tensor:
            """Axes: batch, channel, (q, 1) for each axis, then j counting down for each axis."""
            taps = slide(x, [Window(n, pad=n - 1) for n in overlaps], quotients)
            return taps.reshape(*x.shape[:2], *(size for q in quotients for size in (q, 1)), *overlaps)

        grids = np.indices([*(size for stride in strides for size in (1, stride)), *overlaps])
        taps = [grids[2 * a + 1] + (overlaps[a] - 1 - grids[2 * rank + a]) * strides[a] for a in range(rank)]
        sizes = [window.size for window in self.windows]
        exists = np.all([tap < size for tap, size in zip(taps, sizes, strict=True)], axis=0)
        numbers = constant(np.where(exists, np.ravel_multi_index(taps, sizes, mode="clip"), -1))
        terms = where(equal(by_cell(*winners), numbers) if winners else constant(exists), by_cell(values), 0)

        overlap_axes = tuple(range(2 + 2 * rank, terms.ndim))
        cells = Reduce("sum", overlap_axes, order=(0, *range(2, terms.ndim), 1), short=True)(terms)
        return cells.reshape(*values.shape[:2], *(q * stride for q, stride in zip(quotients, strides, strict=True)))
