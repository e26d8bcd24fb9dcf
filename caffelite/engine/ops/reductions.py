"""Sums and extremes along axes."""

from collections.abc import Iterable
from dataclasses import dataclass

from caffelite.engine.tensor import Op, Order, Shape, Tensor, canonical_axis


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


def fold(kind: str, x: Tensor, axes: Iterable[int] | None) -> Tensor:
    chosen = range(x.ndim) if axes is None else {canonical_axis(axis, x.shape) for axis in axes}
    long_axes = tuple(sorted(axis for axis in chosen if x.shape[axis] != 1))
    return Reduce(kind, long_axes)(x) if long_axes else x
