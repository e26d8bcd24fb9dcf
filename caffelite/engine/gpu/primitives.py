"""The ops that only this back end has. Most stand for one of PyTorch's calls that does the work of several ops."""

from caffelite.ir.ops.convolution import Convolution
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Order, Shape, Tensor, channels_last, plain


@record
class ChannelsLast(ViewOp):
    """The same elements, laid out as cuDNN's tensor-core kernels take them."""

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return channels_last(len(shape))

    def changes(self, x: Tensor) -> bool:
        return x.ndim > 3


@record
class Biased(Op):
    """A convolution of x with weights, plus a third input with a number for each channel."""

    convolution: Convolution

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.convolution.result_shape(*inputs[:2])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return channels_last(len(shape))

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return self.convolution.multiply_adds(y, *inputs[:2])


@record
class RectifierGradient(Op):
    """The first input where the second is positive, and 0 elsewhere."""


@record
class Download(Op):
    """A copy that travels to the host while later steps run."""


@record
class Several(Op):
    """A call with several results, each of which a Part takes."""

    def result_shape(self, *inputs: Tensor) -> Shape:
        return ()

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(0)


@record
class Part(Op):
    number: int
    shape: Shape
    order: Order

    @staticmethod
    def of(results: Tensor, number: int, like: Tensor) -> Tensor:
        return Part(number, like.shape, like.order)(results)

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order


@record
class BatchNorm(Several):
    """From x and perhaps a scale and a shift for each channel: the result, the means, and 1 / sqrt(variance + eps)."""

    eps: float


@record
class BatchNormGradients(Several):
    """From dy, x, BatchNorm's last two results and perhaps its scale: the gradients of x, the scale and the shift."""

    eps: float


@record
class ConvolutionGradients(Several):
    """From dy, x and the weights: the gradients of x and of the weights."""

    convolution: Convolution

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        dy, x, weights = inputs
        return 2 * self.convolution.multiply_adds(dy, x, weights)


@record
class ForEach(Several):
    """A pointwise function on `count` tensors. The inputs are all first operands, and then any second ones."""

    function: str
    count: int
    shared: bool
    """Whether one scalar is the second operand of all."""
