"""ONNX's operators as ops of the engine's graph."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.engine.ops.leaves import Leaf
from caffelite.engine.tensor import Op, Order, Shape, Tensor, plain

OPSET = 18

Attribute = int | float | tuple[int, ...]


@dataclass(frozen=True)
class Operator(Op):
    type: str
    shape: Shape
    attributes: tuple[tuple[str, Attribute], ...]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))

    def is_learned(self, *inputs: Tensor) -> bool:
        return False  # the engine cannot evaluate it


@dataclass(frozen=True)
class Integers(Leaf):
    """Sizes, axes or indices, which ONNX takes as inputs."""

    content: bytes = field(repr=False)

    @property
    def array(self) -> NDArray[np.int64]:
        return np.frombuffer(self.content, np.int64).reshape(self.shape)


def node(type: str, shape: Shape, *inputs: Tensor, **attributes: Attribute) -> Tensor:
    return Operator(type, shape, tuple(attributes.items()))(*inputs)


def integers(values: ArrayLike) -> Tensor:
    array = np.asarray(values, np.int64)
    return Integers(array.shape, array.tobytes())()
