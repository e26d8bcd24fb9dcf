"""Convolution and its two gradients. Tensors are (batch, channel, *space), with any number of spatial axes."""

from collections.abc import Callable, Sequence
from math import prod

from caffelite.ir.ops.narrowing import Dequantize, in_type_of_input, kept_quantized
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Order, Shape, Tensor, channels_last, plain
from caffelite.ir.window import Window


@record
class _Windowed(Op):
    """What a convolution and its transpose have in common. The inputs are x and the weights."""

    windows: tuple[Window, ...] = ()
    space: Shape = ()
    """The spatial sizes of the result."""
    groups: int = 1
    direct: bool = False
    """Whether each output must be its plain sum, so that equal windows give equal bits."""

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return channels_last(len(shape))


@record
class Convolution(_Windowed):
    """Cross-correlation of x with weights (outputs, channels / groups, *taps). With no space, it is x Wᵀ."""

    def result_shape(self, *inputs: Tensor) -> Shape:
        x, weights = inputs
        return x.shape[0], weights.shape[0], *self.space

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        _, weights = inputs
        return y.count * prod(weights.shape[1:])

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        x, weights = inputs
        transposed = TransposedConvolution(self.windows, x.shape[2:], self.groups)
        return transposed(dy, weights), WeightGradient(self.windows, self.groups)(x, dy)


@record
class TransposedConvolution(_Windowed):
    """The adjoint of Convolution with the same weights: its data gradient, and Caffe's Deconvolution."""

    def result_shape(self, *inputs: Tensor) -> Shape:
        x, weights = inputs
        return x.shape[0], weights.shape[1] * self.groups, *self.space

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        x, weights = inputs
        return x.count * prod(weights.shape[1:])

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        x, weights = inputs
        convolution = Convolution(self.windows, x.shape[2:], self.groups)
        return convolution(dy, weights), WeightGradient(self.windows, self.groups)(dy, x)


@record
class WeightGradient(Op):
    """The gradient of Convolution's weights, from its input x and the gradient dy of its result."""

    windows: tuple[Window, ...]
    groups: int

    def result_shape(self, *inputs: Tensor) -> Shape:
        x, dy = inputs
        return dy.shape[1], x.shape[1] // self.groups, *(window.size for window in self.windows)

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        _, dy = inputs
        return dy.count * prod(y.shape[1:])


def swapped(weights: Tensor, groups: int) -> Tensor:
    """The weights, with inputs and outputs changing places in each group."""
    rows, columns, *taps = weights.shape
    by_group = weights.reshape(groups, rows // groups, columns, *taps).transpose(0, 2, 1, *range(3, 3 + len(taps)))
    return by_group.reshape(groups * columns, rows // groups, *taps)


def transposed_in_type_of_input(
    product: Callable[[Tensor, Tensor], Tensor], groups: int, x: Tensor, weights: Tensor
) -> Tensor:
    """`in_type_of_input` for a TransposedConvolution, whose weights do not have their output channels first."""
    if not isinstance(x.op, Dequantize):
        return in_type_of_input(product, x, weights)
    return in_type_of_input(lambda x, whole: product(x, swapped(whole, groups)), x, swapped(weights, groups))


def linear(x: Tensor, weights: Tensor, *, transposed: bool = False) -> Tensor:
    """x Wᵀ, or x W if the weights are `transposed`, on the last axis of x."""
    *outer, depth = x.shape
    y = (TransposedConvolution if transposed else Convolution)()(kept_quantized(x.reshape(prod(outer), depth)), weights)
    return y.reshape(*outer, y.shape[1])
