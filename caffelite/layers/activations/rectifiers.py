"""ReLU and its relatives."""

from caffelite.engine import Tensor, maximum, minimum, where
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ReLU6Parameter, ReLUParameter


def rectified(x: Tensor, slope: float) -> Tensor:
    return where(x > 0, x, slope * x) if slope else maximum(x, 0)


class ReLU(Elementwise, type="ReLU"):
    """y = x where x > 0, and negative_slope * x elsewhere."""

    param: ReLUParameter
    ignores_top = True

    def formula(self, x: Tensor) -> Tensor:
        return rectified(x, self.param.negative_slope)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return where((y if slope >= 0 else x) > 0, dy, slope * dy if slope else 0)


class ReLU6(Elementwise, type="ReLU6"):
    """A ReLU that stops at 6."""

    param: ReLU6Parameter

    def formula(self, x: Tensor) -> Tensor:
        return minimum(rectified(x, self.param.negative_slope), 6)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return where((y if slope >= 0 else x) > 0, where(y < 6, dy, 0), slope * dy if slope else 0)
