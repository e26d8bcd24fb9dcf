"""Adding a blob that is broadcast along the other axes."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, affine
from caffelite.layers.arithmetic.scale import aligned_with, operand_shape
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import BiasParameter


class Bias(OpLayer, type="Bias", bottoms=(1, 2), tops=1):
    """y = x + bias. The bias is the second bottom, or else learned."""

    param: BiasParameter
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if len(shapes) == 1:
            yield Learned(operand_shape(shapes[0], self.param.axis, self.param.num_axes), self.param.filler)

    def value(self, x: Tensor, bias: Tensor) -> Tensor:
        return affine(x, shift=aligned_with(x, bias, self.param.axis))
