"""Ops without inputs, and noise."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.engine.tensor import Op, Order, Shape, Tensor, channels_last, plain


@dataclass(frozen=True)
class Leaf(Op):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Source(Leaf):
    """What a storage holds when a pass begins."""

    storage: int
    order: Order
    learned: bool

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order

    def is_learned(self, *inputs: Tensor) -> bool:
        return self.learned


@dataclass(frozen=True)
class Placeholder(Leaf):
    """A stand-in for any tensor of its shape, to find shapes and gradients with."""

    number: int

    def is_learned(self, *inputs: Tensor) -> bool:
        return False


@dataclass(frozen=True)
class Literal(Leaf):
    """One number everywhere. It is compiled into kernels, so a number that depends on sizes must be a Constant."""

    value: float


@dataclass(frozen=True)
class Constant(Leaf):
    content: bytes = field(repr=False)

    @property
    def array(self) -> NDArray[np.float32]:
        return self.doubles.astype(np.float32)

    @property
    def doubles(self) -> NDArray[np.float64]:
        return np.frombuffer(self.content).reshape(self.shape)


@dataclass(frozen=True)
class Noise(Op):
    """Uniform numbers in [0, 1), decided by a seed of two whole numbers."""

    count: int

    def result_shape(self, *inputs: Tensor) -> Shape:
        return (self.count,)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[None]:
        return [None]


def full(shape: Shape, value: float) -> Tensor:
    return Literal(shape, float(value))()


def constant(values: ArrayLike) -> Tensor:
    array = np.asarray(values, np.float64)
    return Constant(array.shape, array.tobytes())()


def positions(shape: Shape, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis of a shape, ready to broadcast."""
    return constant(np.arange(shape[axis])).aligned(axis, len(shape))


def uniform(like: Tensor, seed: Tensor) -> Tensor:
    order = channels_last(like.ndim) if like.ndim > 3 else plain(like.ndim)
    noise = Noise(like.count)(seed).reshape(*[like.shape[axis] for axis in order])
    return noise.transpose(*map(order.index, range(like.ndim)))
