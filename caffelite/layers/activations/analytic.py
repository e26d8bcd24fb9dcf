"""Powers, exponentials and logarithms of shift + scale * x."""

import math

from caffelite.engine import Tensor, affine, exp, log
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ExpParameter, LogParameter, PowerParameter


def _log_of_base(base: float) -> float:
    if base != -1 and not base > 0:
        raise DefinitionError(f"base must be positive, or -1 for e, not {base:g}")
    return 1 if base == -1 else math.log(base)


class Power(Elementwise, type="Power"):
    """y = (shift + scale * x) ^ power."""

    param: PowerParameter

    def formula(self, x: Tensor) -> Tensor:
        return affine(x, self.param.scale, self.param.shift) ** self.param.power


class Exp(Elementwise, type="Exp"):
    """y = base ^ (shift + scale * x)."""

    param: ExpParameter

    def formula(self, x: Tensor) -> Tensor:
        return exp((x * self.param.scale + self.param.shift) * _log_of_base(self.param.base))


class Log(Elementwise, type="Log"):
    """y = the logarithm to `base` of shift + scale * x."""

    param: LogParameter

    def formula(self, x: Tensor) -> Tensor:
        if self.param.base == 1:
            raise DefinitionError("there is no logarithm to base 1")
        return log(x * self.param.scale + self.param.shift) * (1 / _log_of_base(self.param.base))
