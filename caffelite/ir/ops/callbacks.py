"""NumPy in the middle of a pass, for what ops cannot say: sorting, greedy matching and the like."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Order, Shape, Tensor, plain

Function = Callable[..., Sequence[NDArray[Any]]]


@record
class Callback(Op):
    """The arrays that `function` makes of the inputs, flat and in a row. They have no gradient."""

    function: Function
    count: int

    @property
    def value_if_empty(self) -> None:
        return None

    def result_shape(self, *inputs: Tensor) -> Shape:
        return (self.count,)

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(1)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[None]:
        return [None] * len(inputs)


def callback(function: Function, shapes: Sequence[Shape], *inputs: Tensor) -> list[Tensor]:
    """The arrays, of these shapes, that `function` returns for the inputs' values. The pass waits while it runs.

    Like any op, it must be pure and must not fail: it may run again, on any thread, when a blob is read. It may not
    write to its arguments. Nor may it refer to its layer, which the table of tensors would then keep alive.
    """
    edges = [0, *accumulate(map(prod, shapes))]
    joined = Callback(function, edges[-1])(*inputs)
    return [joined.along(0, edges[n], edges[n + 1]).reshape(*shape) for n, shape in enumerate(shapes)]


def evaluate(function: Function, inputs: Sequence[NDArray[Any]], count: int) -> NDArray[Any]:
    """For a back end: a Callback's value, in the dtype of its first input. As in kernels, infinities are quiet."""
    joined = np.empty(count, inputs[0].dtype)
    with np.errstate(all="ignore"):
        return np.concatenate([array.ravel() for array in function(*inputs)], out=joined)
