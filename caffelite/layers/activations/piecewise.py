"""Activations made of straight lines, other than the rectifiers."""

from caffelite.engine import Tensor, maximum, minimum, where
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ClipParameter, ThresholdParameter


class AbsVal(Elementwise, type="AbsVal"):
    """y = |x|."""

    def formula(self, x: Tensor) -> Tensor:
        return abs(x)


class Clip(Elementwise, type="Clip"):
    """y = x, held between `min` and `max`. The gradient passes at both bounds."""

    param: ClipParameter

    def formula(self, x: Tensor) -> Tensor:
        if not self.param.IsInitialized() or self.param.min > self.param.max:
            raise DefinitionError("clip_param needs a min, and a max that is no smaller")
        return minimum(maximum(x, self.param.min), self.param.max)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        return where((x >= self.param.min) * (x <= self.param.max), dy, 0)


class Threshold(Elementwise, type="Threshold"):
    """y = 1 where x > threshold, and 0 elsewhere. Its gradient is zero."""

    param: ThresholdParameter

    def formula(self, x: Tensor) -> Tensor:
        return x > self.param.threshold
