"""Symbolic tensors: the graph of ops that layers are written in."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache
from math import prod
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeVar

from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.expressions import is_recording
from caffelite.ir.sizes import Size, as_axis, identity

F = TypeVar("F", bound=Callable[..., Any])

Shape = tuple[int, ...]
Order = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""
Axes = int | Iterable[int] | None

_depth, _is_learned = attrgetter("depth"), attrgetter("learned")


@cache
def plain(rank: int) -> Order:
    return tuple(range(rank))


@cache
def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else plain(rank)


def long_axes(order: Iterable[int], shape: Shape) -> list[int]:
    """The axes whose length is not 1."""
    return [axis for axis in order if type(size := shape[axis]) is Size or size != 1]


def _simplest(order: Order, shape: Shape) -> Order:
    """The plain order, if this one differs from it only in axes of length 1."""
    default = plain(len(shape))
    return default if order == default or (axes := long_axes(order, shape)) == sorted(axes) else order


def canonical_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"axis {axis} is out of range for shape {shape}")
    return axis % len(shape)


class Op:
    """A pure function of tensors. Subclasses are records of whatever else the result depends on."""

    interned: ClassVar[bool] = True
    """Whether equal ops on the same inputs give the very same Tensor, which removes all repeated work from a graph."""
    learned_last: ClassVar[bool] = False
    """Whether its learned inputs are large, as packed weights are, and so are best computed after the others."""

    @property
    def value_if_empty(self) -> float | None:
        """What fills the result if an input has no elements, or None if that depends on the other inputs."""
        return 0.0

    def __call__(self, *inputs: Tensor) -> Tensor:
        if (simpler := self.simplify(*inputs)) is not None:
            return simpler
        if not self.interned:
            return Tensor(self, inputs)
        fields = tuple(vars(self).values())  # which hash faster than the op
        key = type(self), identity(fields) if is_recording() else fields, *map(id, inputs)
        known = _tensors.get(key)
        tensor = None if known is None else known()
        if tensor is None:
            tensor = Tensor(self, inputs)
            known = _Interned(tensor, _forget)
            known.key, _tensors[key] = key, known
        return tensor

    def result_shape(self, *inputs: Tensor) -> Shape:
        return inputs[0].shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        """The layout in which the result comes most cheaply."""
        return inputs[0].order if inputs else plain(len(shape))

    def result_dtype(self, *inputs: Tensor) -> DType:
        """What the result is stored as, which is FLOAT unless the op rounds or only moves numbers."""
        return FLOAT

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        """How many the direct sums take, if the op is a convolution or a matrix product."""
        return 0

    def is_learned(self, *inputs: Tensor) -> bool:
        return all(map(_is_learned, inputs))

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        """A simpler tensor with the same value, if there is one."""
        return None

    def decompose(self, *inputs: Tensor) -> Tensor | None:
        """The same value from simpler ops, for a back end that has nothing better."""
        return None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        """The gradient for each input, or None where it is zero. What nothing reads is never computed."""
        raise DefinitionError(f"{type(self).__name__} has no gradient")


class _Interned(weakref.ref["Tensor"]):
    __slots__ = ("key",)
    key: tuple[object, ...]


_tensors: dict[tuple[object, ...], _Interned] = {}
"""Those that are alive. A WeakValueDictionary takes several times as long."""


def _forget(dead: _Interned) -> None:
    _tensors.pop(dead.key, None)


class Tensor:
    """An array of floats that is not computed yet. Arithmetic broadcasts as in NumPy; comparisons give 0 or 1."""

    __slots__ = (
        "__weakref__",
        "count",
        "depth",
        "dtype",
        "inputs",
        "learned",
        "long_rank",
        "ndim",
        "op",
        "order",
        "shape",
    )
    __array_ufunc__ = None

    def __init__(self, op: Op, inputs: tuple[Tensor, ...]) -> None:
        self.op, self.inputs = op, inputs
        shape = op.result_shape(*inputs)
        if symbolic := Size in map(type, shape):
            shape = tuple(map(as_axis, shape))
        self.shape: Shape = shape
        self.ndim: int = len(shape)
        self.long_rank = len(long_axes(plain(self.ndim), shape)) if symbolic else self.ndim - shape.count(1)
        """How many of its axes have a length other than 1."""
        self.count: int = prod(shape)
        order = op.result_order(shape, *inputs)
        self.order: Order = order if self.long_rank == self.ndim else _simplest(order, shape)
        self.dtype: DType = op.result_dtype(*inputs)
        self.learned: bool = op.is_learned(*inputs)
        """Whether it depends on nothing but parameters and constants."""
        self.depth: int = 1 + max(map(_depth, inputs)) if inputs else 0

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.shape}>"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while it is traced: use `where`, not `if`")

    def __len__(self) -> int:
        return self.shape[canonical_axis(0, self.shape)]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a tensor has no value while it is traced: use the functions of caffelite.engine, not NumPy's")

    # Each family of ops defines its methods with `method`, so that this module needs none of them.
    __add__: ClassVar[_Operator]
    __radd__: ClassVar[_Operator]
    __sub__: ClassVar[_Operator]
    __rsub__: ClassVar[_Operator]
    __mul__: ClassVar[_Operator]
    __rmul__: ClassVar[_Operator]
    __truediv__: ClassVar[_Operator]
    __rtruediv__: ClassVar[_Operator]
    __pow__: ClassVar[_Operator]
    __lt__: ClassVar[_Operator]
    __gt__: ClassVar[_Operator]
    __le__: ClassVar[_Operator]
    __ge__: ClassVar[_Operator]
    __eq__: ClassVar[_Operator]  # type: ignore[assignment]
    __ne__: ClassVar[_Operator]  # type: ignore[assignment]
    __neg__: ClassVar[_Method]
    __abs__: ClassVar[_Method]
    __getitem__: ClassVar[_Method]
    along: ClassVar[_Method]
    aligned: ClassVar[_Method]
    broadcast: ClassVar[_Method]
    reshape: ClassVar[_Method]
    transpose: ClassVar[_Method]
    sum: ClassVar[_Method]
    mean: ClassVar[_Method]
    max: ClassVar[_Method]
    min: ClassVar[_Method]


Operand: TypeAlias = Tensor | float
_Operator: TypeAlias = Callable[[Tensor, Operand], Tensor]
_Method: TypeAlias = Callable[..., Tensor]


def method(*names: str) -> Callable[[F], F]:
    """Make a function a method of Tensor, by its own name unless others are given."""

    def attach(function: F) -> F:
        for name in names or [function.__name__]:
            setattr(Tensor, name, function)
        return function

    return attach


def topological(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The roots and all that they need, inputs first, without what is in `stop` or behind it.

    Among a node's inputs the small and the shallow come first. So a kernel's epilogue finds its other operands ready.
    Small means with few long axes, since the order of a gradient's terms must not depend on sizes.
    """
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack: list[Tensor | None] = [*reversed(list(roots))]  # below a None lies a node whose inputs are done
    while stack:
        node = stack.pop()
        if node is None:
            order.append(stack.pop())  # type: ignore[arg-type]
        elif node not in seen and node not in stop:
            seen.add(node)
            stack += node, None
            key = _weight_if_learned_last if node.op.learned_last else _weight
            stack += node.inputs if len(node.inputs) < 2 else sorted(node.inputs, key=key, reverse=True)
    return order


def _weight(tensor: Tensor) -> tuple[bool, int, int]:
    return not tensor.learned, tensor.long_rank, tensor.depth


def _weight_if_learned_last(tensor: Tensor) -> tuple[bool, int, int]:
    return tensor.learned, tensor.long_rank, tensor.depth


def rewrite(
    roots: Sequence[Tensor],
    replacements: dict[Tensor, Tensor],
    rule: Callable[..., Tensor] = Op.__call__,
) -> list[Tensor]:
    """Build the roots again from the bottom up by `rule(op, *new_inputs)`, adding each node to `replacements`."""
    for node in topological(roots, stop=replacements):
        replacements[node] = rule(node.op, *[replacements[x] for x in node.inputs])
    return [replacements[root] for root in roots]
