"""Symbolic tensors: the graph of ops that layers are written in."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from math import prod
from numbers import Real
from typing import Any, ClassVar, NoReturn, TypeAlias

from caffelite.errors import DefinitionError, ShapeError
from caffelite.jit.elements import Element

Shape = tuple[int, ...]
Order = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""
Axes = int | Iterable[int] | None


@cache
def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else plain(rank)


@lru_cache(maxsize=4096)
def _simplest(order: Order, shape: Shape) -> Order:
    """The plain order, if this one differs from it only in axes of length 1."""
    long_axes = [axis for axis in order if shape[axis] != 1]
    return plain(len(shape)) if long_axes == sorted(long_axes) else order


def canonical_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"axis {axis} is out of range for shape {shape}")
    return axis % len(shape)


class Op:
    """A pure function of tensors. Subclasses are frozen dataclasses of whatever else the result depends on."""

    interned: ClassVar[bool] = True
    """Whether equal ops on the same inputs give the very same Tensor, which removes all repeated work from a graph."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        if (simpler := self.simplify(*inputs)) is not None:
            return simpler
        if not self.interned:
            return Tensor(self, inputs)
        key = self, *map(id, inputs)
        tensor = _tensors.get(key)
        if tensor is None:
            tensor = _tensors[key] = Tensor(self, inputs)
        return tensor

    def result_shape(self, *inputs: Tensor) -> Shape:
        return inputs[0].shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        """The layout in which the result comes most cheaply."""
        return inputs[0].order if inputs else plain(len(shape))

    def result_element(self, *inputs: Tensor) -> Element | None:
        """What the result is stored as, if that is narrower than a float."""
        return None

    def is_learned(self, *inputs: Tensor) -> bool:
        return all(x.learned for x in inputs)

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        """A simpler tensor with the same value, if there is one."""
        return None

    def decompose(self, *inputs: Tensor) -> Tensor | None:
        """The same value from simpler ops, for a back end that has nothing better."""
        return None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        """The gradient for each input, or None where it is zero. What nothing reads is never computed."""
        raise DefinitionError(f"{type(self).__name__} has no gradient")


_tensors: weakref.WeakValueDictionary[tuple[object, ...], Tensor] = weakref.WeakValueDictionary()


def _operator(function: str) -> tuple[Callable[[Tensor, Operand], Tensor], Callable[[Tensor, Operand], Tensor]]:
    return lambda a, b: pointwise.apply(function, a, b), lambda a, b: pointwise.apply(function, b, a)


class Tensor:
    """An array of floats that is not computed yet. Arithmetic broadcasts as in NumPy; comparisons give 0 or 1."""

    __slots__ = ("__weakref__", "count", "depth", "element", "inputs", "learned", "op", "order", "shape")
    __array_ufunc__ = None

    def __init__(self, op: Op, inputs: tuple[Tensor, ...]) -> None:
        self.op, self.inputs = op, inputs
        self.shape = shape = op.result_shape(*inputs)
        self.count: int = prod(shape)
        order = op.result_order(shape, *inputs)
        self.order: Order = _simplest(order, shape)
        self.element: Element | None = op.result_element(*inputs)
        self.learned: bool = op.is_learned(*inputs)
        """Whether it depends on nothing but parameters and constants."""
        self.depth: int = 1 + max([x.depth for x in inputs]) if inputs else 0

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.shape}>"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while it is traced: use `where`, not `if`")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("at_most")

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return pointwise.equal(self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return 1 - pointwise.equal(self, other)

    __hash__ = object.__hash__  # sets and dicts go by identity, but `in` on a list of tensors would compare

    def __neg__(self) -> Tensor:
        return pointwise.apply("negate", self)

    def __abs__(self) -> Tensor:
        return pointwise.apply("absolute", self)

    def __pow__(self, exponent: float) -> Tensor:
        if not isinstance(exponent, Real):
            raise TypeError("an exponent must be a number: write exp(y * log(x)) for x ** y")
        return pointwise.apply("power", self, exponent)

    def __getitem__(self, index: object) -> Tensor:
        return views.indexed(self, index if isinstance(index, tuple) else (index,))

    def __len__(self) -> int:
        return self.shape[canonical_axis(0, self.shape)]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a tensor has no value while it is traced: use the functions of caffelite.engine, not NumPy's")

    def along(self, axis: int, start: int, stop: int) -> Tensor:
        """A slice of one axis."""
        return self[(*[slice(None)] * canonical_axis(axis, self.shape), slice(start, stop))]

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """One size may be -1, for what is left."""
        sizes = _spread(shape)
        if sizes.count(-1) == 1 and (known := -prod(sizes)) > 0 and self.count % known == 0:
            sizes = tuple([self.count // known if size == -1 else size for size in sizes])
        return views.Reshape(sizes)(self)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """By default, the axes are reversed."""
        order = tuple([canonical_axis(axis, self.shape) for axis in _spread(axes)]) or plain(self.ndim)[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"axes {_spread(axes)} are not an order of all the axes of shape {self.shape}")
        return views.Transpose(order)(self)

    def broadcast(self, shape: Shape) -> Tensor:
        return views.Broadcast(shape)(self.aligned(len(shape) - self.ndim, len(shape)))

    def aligned(self, axis: int, rank: int) -> Tensor:
        """With axes of length 1 around it, so that it broadcasts from `axis` on in a tensor of this rank."""
        return self.reshape(*[1] * axis, *self.shape, *[1] * (rank - axis - self.ndim))

    def sum(self, axis: Axes = None, keepdims: bool | None = None) -> Tensor:
        """A single axis goes, as in NumPy. Several axes, or all, stay with length 1. So too in `max`, `min`, `mean`."""
        return reductions.fold("sum", self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool | None = None) -> Tensor:
        return reductions.fold("max", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool | None = None) -> Tensor:
        return reductions.fold("min", self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool | None = None) -> Tensor:
        total = self.sum(axis, keepdims)
        return total / leaves.constant(self.count // (total.count or 1))


def _spread(numbers: Sequence[Any]) -> tuple[int, ...]:
    """Numbers that are given one by one or as a single sequence."""
    return tuple(numbers[0] if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers)


Operand: TypeAlias = Tensor | float


def topological(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The roots and all that they need, inputs first, without what is in `stop` or behind it.

    Among a node's inputs the small and the shallow come first. So a kernel's epilogue finds its other operands ready.
    """
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            for x in node.inputs if len(node.inputs) < 2 else sorted(node.inputs, key=_weight, reverse=True):
                stack.append((x, False))
    return order


def _weight(tensor: Tensor) -> tuple[bool, int, int]:
    return not tensor.learned, tensor.count, tensor.depth


def rewrite(
    roots: Sequence[Tensor],
    replacements: dict[Tensor, Tensor],
    rule: Callable[..., Tensor] = Op.__call__,
) -> list[Tensor]:
    """Build the roots again from the bottom up by `rule(op, *new_inputs)`, adding each node to `replacements`."""
    for node in topological(roots, stop=replacements):
        replacements[node] = rule(node.op, *[replacements[x] for x in node.inputs])
    return [replacements[root] for root in roots]


from caffelite.engine.ops import leaves, pointwise, reductions, views  # noqa: E402  (they subclass Op)
