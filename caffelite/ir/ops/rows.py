"""Picking rows by their numbers, and the gradient of that."""

from math import prod

from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Order, Shape, Tensor, plain


@record
class Gather(Op):
    """The rows of a matrix that a vector of indices names. An index is truncated, and clamped to the rows."""

    def result_shape(self, *inputs: Tensor) -> Shape:
        table, indices = inputs
        return indices.count, table.shape[1]

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(2)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor | None]:
        table, indices = inputs
        return [ScatterAdd(table.shape[0])(dy, indices), None]


@record
class ScatterAdd(Op):
    """The adjoint of Gather: each of `rows` rows is the sum, in order, of the input's rows whose index names it."""

    rows: int

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.rows, inputs[0].shape[1]

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(2)


def gather(x: Tensor, indices: Tensor) -> Tensor:
    """x[indices], for a vector of indices. Each item keeps its layout."""
    order = 0, *(axis for axis in x.order if axis)
    items, *item = (x.shape[axis] for axis in order)
    picked = Gather()(x.transpose(*order).reshape(items, prod(item)), indices)
    return picked.reshape(indices.count, *item).transpose(*map(order.index, range(x.ndim)))
