"""Activations made of straight lines, other than the rectifiers."""

from caffelite.engine import Tensor, maximum, minimum, where
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ClipParameter, HardSigmoidParameter, ThresholdParameter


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


class HardSigmoid(Elementwise, type="HardSigmoid"):
    """y = alpha * x + beta, held between 0 and 1."""

    param: HardSigmoidParameter

    def formula(self, x: Tensor) -> Tensor:
        return minimum(maximum(x * self.param.alpha + self.param.beta, 0), 1)


class HardSwish(Elementwise, type="HardSwish"):
    """y = x ReLU6(x + 3) / 6."""

    def formula(self, x: Tensor) -> Tensor:
        return x * minimum(maximum(x * (1 / 6) + 0.5, 0), 1)


class Threshold(Elementwise, type="Threshold"):
    """y = 1 where x > threshold, and 0 elsewhere. Its gradient is zero."""

    param: ThresholdParameter

    def formula(self, x: Tensor) -> Tensor:
        return x > self.param.threshold
