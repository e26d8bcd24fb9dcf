"""The rectifier that learns its slope."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, where
from caffelite.layers.arithmetic.scale import aligned_with, operand_shape
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import FillerParameter, PReLUParameter


class PReLU(OpLayer, type="PReLU", bottoms=1, tops=1):
    """y = x where x > 0, and slope * x elsewhere. Each channel learns a slope, or all share one."""

    param: PReLUParameter
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        filler = self.param.filler if self.param.HasField("filler") else FillerParameter(value=0.25)
        yield Learned(operand_shape(shapes[0], axis=1, num_axes=0 if self.param.channel_shared else 1), filler)

    def value(self, x: Tensor, slope: Tensor) -> Tensor:
        return where(x > 0, x, aligned_with(x, slope, axis=1) * x)
