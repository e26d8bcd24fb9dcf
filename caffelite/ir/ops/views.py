"""Ops that show a tensor's elements in another arrangement. A back end makes them strides where it can."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from caffelite.errors import ShapeError
from caffelite.ir.dtypes import DType
from caffelite.ir.ops.leaves import Literal, full
from caffelite.ir.ops.pointwise import sum_to
from caffelite.ir.records import record
from caffelite.ir.sizes import exact_quotient, same, same_shape
from caffelite.ir.tensor import Op, Order, Shape, Tensor, canonical_axis, long_axes, method, plain


class ViewOp(Op):
    def result_dtype(self, *inputs: Tensor) -> DType:
        return inputs[0].dtype

    def changes(self, x: Tensor) -> bool:
        return self.result_shape(x) != x.shape

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        if not self.changes(x):
            return x
        return full(self.result_shape(x), x.op.value) if isinstance(x.op, Literal) else None


@record
class Reshape(ViewOp):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        if prod(self.shape) != inputs[0].count or [size for size in self.shape if size < 0]:
            raise ShapeError(f"shape {inputs[0].shape} cannot be reshaped to {self.shape}")
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        """The input's layout if the axes that merge are neighbours in it, and else the plain one, by a copy."""
        (x,) = inputs
        if x.order == plain(x.ndim) or same(x.count, 0):
            return plain(len(shape))
        layout = long_axes(x.order, x.shape)
        places: dict[int, int] = {}
        for old, new in _regrouped(x.shape, shape):
            first = layout.index(old[0])
            if layout[first : first + len(old)] != old:
                return plain(len(shape))
            places |= dict.fromkeys(new, first)
        for axis in range(len(shape)):  # an axis of length 1 stays behind its predecessor
            places.setdefault(axis, places.get(axis - 1, -1))
        return tuple(sorted(range(len(shape)), key=places.__getitem__))

    def changes(self, x: Tensor) -> bool:
        return len(self.shape) != x.ndim or self.shape != x.shape

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return self(*inputs[0].inputs) if isinstance(inputs[0].op, Reshape) else super().simplify(*inputs)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [dy.reshape(*inputs[0].shape)]


def _regrouped(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of long axes that hold the same elements in both shapes."""
    olds, news = long_axes(plain(len(old)), old), long_axes(plain(len(new)), new)
    groups = []
    while olds:
        a, b = [olds.pop(0)], [news.pop(0)]
        while (have := prod(old[axis] for axis in a)) != (need := prod(new[axis] for axis in b)):
            shorter, rest = (a, olds) if have < need else (b, news)
            shorter.append(rest.pop(0))
        groups.append((a, b))
    return groups


@record
class Transpose(ViewOp):
    axes: tuple[int, ...]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([inputs[0].shape[axis] for axis in self.axes])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return tuple(map(self.axes.index, inputs[0].order))

    def changes(self, x: Tensor) -> bool:
        return self.axes != plain(x.ndim)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [dy.transpose(*map(self.axes.index, range(y.ndim)))]


@record
class Broadcast(ViewOp):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        if any(old not in (1, new) for old, new in zip(inputs[0].shape, self.shape, strict=True)):
            raise ShapeError(f"shape {inputs[0].shape} cannot be broadcast to {self.shape}")
        return self.shape

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [sum_to(dy, inputs[0].shape)]


@method()
def reshape(x: Tensor, *shape: int | Sequence[int]) -> Tensor:
    """One size may be -1, for what is left."""
    sizes = _spread(shape)
    if same_shape(sizes, x.shape):
        return x
    if sizes.count(-1) == 1 and (known := -prod(sizes)) > 0 and (left := exact_quotient(x.count, known)) is not None:
        sizes = tuple([left if size == -1 else size for size in sizes])
    return Reshape(sizes)(x)


@method()
def transpose(x: Tensor, *axes: int | Sequence[int]) -> Tensor:
    """By default, the axes are reversed."""
    order = tuple([canonical_axis(axis, x.shape) for axis in _spread(axes)]) or plain(x.ndim)[::-1]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"axes {_spread(axes)} are not an order of all the axes of shape {x.shape}")
    return Transpose(order)(x)


@method()
def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return Broadcast(shape)(x.aligned(len(shape) - x.ndim, len(shape)))


@method()
def aligned(x: Tensor, axis: int, rank: int) -> Tensor:
    """With axes of length 1 around it, so that it broadcasts from `axis` on in a tensor of this rank."""
    return Reshape((1,) * axis + x.shape + (1,) * (rank - axis - x.ndim))(x)


def _spread(numbers: Sequence[Any]) -> tuple[int, ...]:
    """Numbers that are given one by one or as a single sequence."""
    return tuple(numbers[0] if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers)
