"""Sums and extremes along axes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from caffelite.engine.tensor import Axes, Op, Order, Shape, Tensor, canonical_axis


@dataclass(frozen=True)
class Reduce(Op):
    """One of `kernels.reductions.FOLDS` along axes, which stay with length 1."""

    fold: str
    axes: tuple[int, ...]
    order: Order | None = None
    """The result's layout, where the input's is not the right one."""

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape)])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order or inputs[0].order

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        (x,) = inputs
        if self.fold == "sum":
            return [dy.broadcast(x.shape)]
        return [dy * (x >= y if self.fold == "max" else x <= y)]


def fold(kind: str, x: Tensor, axes: Axes, keepdims: bool | None) -> Tensor:
    """Unless `keepdims` says otherwise, a single axis goes, as in NumPy, and a list of axes stays."""
    single = isinstance(axes, Integral)
    given: Any = range(x.ndim) if axes is None else [axes] if single else axes
    chosen = {canonical_axis(axis, x.shape) for axis in given}
    long_axes = tuple(sorted(axis for axis in chosen if x.shape[axis] != 1))
    y = Reduce(kind, long_axes)(x) if long_axes else x
    if keepdims or (keepdims is None and not single):
        return y
    return y.reshape(*(size for axis, size in enumerate(x.shape) if axis not in chosen))
