"""Softmax."""

from caffelite import engine
from caffelite.engine import Tensor, canonical_axis
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import SoftmaxParameter


class Softmax(OpLayer, type="Softmax", bottoms=1, tops=1):
    """y = exp(x) / the sum of exp(x) along `axis`."""

    param: SoftmaxParameter
    narrows = "by itself"

    def value(self, x: Tensor) -> Tensor:
        return engine.Softmax(canonical_axis(self.param.axis, x.shape))(x)
