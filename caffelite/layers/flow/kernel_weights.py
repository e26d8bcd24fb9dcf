"""How LiteFlowNet turns distances into the weights of a local convolution."""

from caffelite.engine import Tensor, exp, without_gradient
from caffelite.layers.op_layer import Elementwise, OpLayer
from caffelite.layers.vision.geometry import image_shape


class NegSquare(Elementwise, type="NegSquare"):
    """y = -x²"""

    def formula(self, x: Tensor) -> Tensor:
        return -x * x


class ExpMax(OpLayer, type="ExpMax", bottoms=1, tops=1):
    """y = exp(x - m), where m is the pixel's largest channel: a softmax's numerator. The gradient holds m constant."""

    def value(self, x: Tensor) -> Tensor:
        image_shape(x.shape)
        return exp(x - without_gradient(x.max([1])))
