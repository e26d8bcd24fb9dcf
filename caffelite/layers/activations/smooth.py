"""Rectifiers with a rounded corner."""

from caffelite.engine import Tensor, exp, log, maximum, sigmoid, where
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ELUParameter, SwishParameter


class ELU(Elementwise, type="ELU"):
    """y = x where x > 0, and alpha (exp(x) - 1) elsewhere."""

    param: ELUParameter

    def formula(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.param.alpha * (exp(x) - 1))

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        alpha = self.param.alpha
        return where((y if alpha >= 0 else x) > 0, dy, dy * (y + alpha))


class BNLL(Elementwise, type="BNLL"):
    """y = log(1 + exp(x)), also known as softplus."""

    def formula(self, x: Tensor) -> Tensor:
        return maximum(x, 0) + log(1 + exp(-abs(x)))

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        return dy * sigmoid(x)


class Swish(Elementwise, type="Swish"):
    """y = x sigmoid(beta * x)."""

    param: SwishParameter

    def formula(self, x: Tensor) -> Tensor:
        return x * sigmoid(self.param.beta * x)
