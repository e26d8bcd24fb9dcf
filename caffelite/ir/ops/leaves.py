"""Ops without inputs, and noise."""

from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.ir.records import record
from caffelite.ir.sizes import is_symbolic
from caffelite.ir.tensor import Op, Order, Shape, Tensor, channels_last, plain

_RAMP_LIMIT = 2**31  # a vector's integers have 32 bits


@record
class Leaf(Op):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape


@record
class Source(Leaf):
    """What a storage holds when a pass begins."""

    storage: int
    order: Order
    learned: bool

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order

    def is_learned(self, *inputs: Tensor) -> bool:
        return self.learned


@record
class Placeholder(Leaf):
    """A stand-in for any tensor of its shape, to find shapes and gradients with."""

    number: int

    def is_learned(self, *inputs: Tensor) -> bool:
        return False


@record
class Literal(Leaf):
    """One number everywhere. It is compiled into kernels, so a size must come from `constant` instead."""

    value: float


@record
class Constant(Leaf):
    content: bytes = field(repr=False)

    @property
    def array(self) -> NDArray[np.float32]:
        return self.doubles.astype(np.float32)

    @property
    def doubles(self) -> NDArray[np.float64]:
        return np.frombuffer(self.content).reshape(self.shape)


@record
class Ramp(Leaf):
    """The whole numbers from `start` on, along at most one axis. It stands for a Constant that depends on Sizes."""

    start: int


@record
class Noise(Op):
    """Uniform numbers in [0, 1), decided by a seed of two whole numbers."""

    shape: Shape

    @property
    def numbering(self) -> Order:
        """The order in which the elements take their numbers from the seed's stream, however they lie in memory."""
        rank = len(self.shape)
        return channels_last(rank) if rank > 3 else plain(rank)

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[None]:
        return [None]


def full(shape: Shape, value: float) -> Tensor:
    return Literal(shape, float(value))()


def constant(values: ArrayLike) -> Tensor:
    """An array, a number or a size as a tensor."""
    size: Any = values
    if is_symbolic(size) and -_RAMP_LIMIT < size < _RAMP_LIMIT:
        return Ramp((), size)()
    array = np.asarray(values, np.float64)
    return Constant(array.shape, array.tobytes())()


def positions(shape: Shape, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis of a shape, ready to broadcast."""
    size = shape[axis]
    numbers = Ramp((size,), 0)() if is_symbolic(size) else constant(np.arange(size))
    return numbers.aligned(axis, len(shape))


def uniform(like: Tensor, seed: Tensor) -> Tensor:
    return Noise(like.shape)(seed)
