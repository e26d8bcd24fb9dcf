"""Sums and extremes along axes."""

from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from caffelite.ir.ops.leaves import constant
from caffelite.ir.records import record
from caffelite.ir.tensor import Axes, Op, Order, Shape, Tensor, canonical_axis, long_axes, method

LARGEST = float(np.finfo(np.float32).max)
IDENTITIES = {"sum": 0.0, "max": -LARGEST, "min": LARGEST}
"""Each kind of reduction, with what it starts from. A NaN is never an extreme."""


@record
class Reduce(Op):
    """One of the `IDENTITIES`' kinds of reduction along axes, which stay with length 1."""

    kind: str
    axes: tuple[int, ...]
    order: Order | None = None
    """The result's layout, where the input's is not the right one."""
    short: bool = False
    """Whether it has few terms whatever the size of the image, as a window has."""

    @property
    def value_if_empty(self) -> float:
        return IDENTITIES[self.kind]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape)])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order or inputs[0].order

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        (x,) = inputs
        if self.kind == "sum":
            return [dy.broadcast(x.shape)]
        return [dy * (x >= y if self.kind == "max" else x <= y)]


def _reduced(x: Tensor, kind: str, axis: Axes, keepdims: bool | None) -> Tensor:
    """Unless `keepdims` says otherwise, a single axis goes, as in NumPy. Several axes, or all, stay with length 1."""
    chosen = _chosen(x, axis)
    reduced = tuple(long_axes(chosen, x.shape))
    y = Reduce(kind, reduced)(x) if reduced else x
    if keepdims or (keepdims is None and not isinstance(axis, Integral)):
        return y
    return y.reshape(*(size for number, size in enumerate(x.shape) if number not in chosen))


def _chosen(x: Tensor, axes: Axes) -> list[int]:
    given: Any = range(x.ndim) if axes is None else [axes] if isinstance(axes, Integral) else axes
    return sorted({canonical_axis(axis, x.shape) for axis in given})


method("sum")(lambda x, axis=None, keepdims=None: _reduced(x, "sum", axis, keepdims))
method("max")(lambda x, axis=None, keepdims=None: _reduced(x, "max", axis, keepdims))
method("min")(lambda x, axis=None, keepdims=None: _reduced(x, "min", axis, keepdims))


@method()
def mean(x: Tensor, axis: Axes = None, keepdims: bool | None = None) -> Tensor:
    axes = _chosen(x, axis)
    total = x.sum(axis if isinstance(axis, Integral) else axes, keepdims)
    return total / constant(prod(x.shape[number] for number in axes))
