"""ONNX's operators as ops of the engine's graph."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto

from caffelite.ir.ops.leaves import Leaf, full
from caffelite.ir.records import record
from caffelite.ir.sizes import Size, fixed, is_symbolic
from caffelite.ir.tensor import Op, Order, Shape, Tensor, plain

OPSET = 18
END = 2**63 - 1
"""As the end of a slice, the end of the axis."""

Attribute = int | float | str | tuple[int, ...]


@record
class Operator(Op):
    """It stands for the operator's last output."""

    type: str
    shape: Shape = field(repr=False)
    attributes: tuple[tuple[str, Attribute], ...]

    @property
    def outputs(self) -> int:
        return 2 if self.type == "TopK" else 1

    @property
    def value_if_empty(self) -> None:
        return None

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))

    def is_learned(self, *inputs: Tensor) -> bool:
        return False  # the engine cannot evaluate it


@record
class Integers(Leaf):
    """Sizes, axes or indices, which ONNX takes as inputs."""

    content: bytes = field(repr=False)

    @property
    def array(self) -> NDArray[np.int64]:
        return np.frombuffer(self.content, np.int64).reshape(self.shape)


@record
class Sizes(Leaf):
    """One integer or a list of them, of which some depend on the inputs' shapes."""

    sizes: tuple[int, ...]


@record
class StoredAs(Op):
    """A learned tensor, which the model holds rounded to a NumPy integer type."""

    dtype: str


def stored_as(dtype: str, x: Tensor) -> Tensor:
    return StoredAs(dtype)(x)


def node(type: str, shape: Shape, *inputs: Tensor, **attributes: Attribute) -> Tensor:
    """An attribute is a constant of the model, so a Size in one is guarded to keep its value."""
    return Operator(type, shape, tuple((name, _constant(value)) for name, value in attributes.items()))(*inputs)


def _constant(value: Attribute) -> Attribute:
    return tuple(map(fixed, value)) if isinstance(value, tuple) else fixed(value) if isinstance(value, Size) else value


def integers(values: ArrayLike) -> Tensor:
    if isinstance(values, Size):
        return Sizes((), (values,))()
    if isinstance(values, list | tuple) and any(map(is_symbolic, values)):
        return Sizes((len(values),), tuple(values))()
    array = np.asarray(values, np.int64)
    return Integers(array.shape, array.tobytes())()


ABSENT = Leaf((0,))()
"""An optional input that is left out."""


class _Operators:
    """`ops.Gather(x, [0, 2], axis=1)` is that operator. Floats become float32 inputs, and ints and lists int64 ones.

    The result's shape is left to the runtime. To the engine it is a scalar, so arithmetic on floats works on it.
    """

    def __getattr__(self, type: str) -> Callable[..., Tensor]:
        return lambda *inputs, **attributes: node(type, (), *map(_tensor, inputs), **attributes)


ops = _Operators()


def _tensor(x: Tensor | float | Sequence[int]) -> Tensor:
    return x if isinstance(x, Tensor) else full((), x) if isinstance(x, float) else integers(x)


def shaped(x: Tensor, *shape: int) -> Tensor:
    """A result of `ops` with the shape that it has in this trace, for the layers after it."""
    assert isinstance(x.op, Operator)
    return replace(x.op, shape=shape)(*x.inputs)


def length(x: Tensor, axis: int) -> Tensor:
    """The length of an axis at run time, as a list of one integer."""
    return ops.Shape(x, start=axis, end=axis + 1)


def floats(x: Tensor) -> Tensor:
    return ops.Cast(x, to=TensorProto.FLOAT)


def whole(x: Tensor) -> Tensor:
    return ops.Cast(x, to=TensorProto.INT64)
