"""Rectifiers with a rounded corner."""

from math import pi, sqrt

from caffelite.engine import Tensor, exp, fma, log, maximum, minimum, sigmoid, where
from caffelite.layers.op_layer import Elementwise
from caffelite.proto.caffe_pb2 import ELUParameter, GELUParameter, SwishParameter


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


class GELU(Elementwise, type="GELU"):
    """y = x P(x), where P is the standard normal distribution function, or with `approximate` a tanh close to it.

    P is computed to 1e-7, in f64 too.
    """

    param: GELUParameter

    def formula(self, x: Tensor) -> Tensor:
        if self.param.approximate:
            return x * sigmoid(x * (TANH_SLOPE + TANH_SLOPE * TANH_CUBIC * x * x))
        distance = minimum(abs(x), _FAR)
        return maximum(x, 0) - distance * _normal_tail(distance)

    def gradient(self, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        x = minimum(maximum(x, -_FAR), _FAR)
        if self.param.approximate:
            gate = sigmoid(x * (TANH_SLOPE + TANH_SLOPE * TANH_CUBIC * x * x))
            return dy * gate * (1 + x * (1 - gate) * TANH_SLOPE * (1 + 3 * TANH_CUBIC * x * x))
        tail = _normal_tail(abs(x))
        return dy * (where(x > 0, 1 - tail, tail) + x * exp(-0.5 * x * x) / sqrt(2 * pi))


TANH_SLOPE = 2 * sqrt(2 / pi)  # doubled, since (1 + tanh(z)) / 2 = sigmoid(2 z)
TANH_CUBIC = 0.044715
TAIL_SCALE = 0.2316419
TAIL_SERIES = [b / sqrt(2 * pi) for b in (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)]
_FAR = 8  # beyond it, the tail is below 1e-15


def _normal_tail(x: Tensor) -> Tensor:
    """1 - P(x) for x >= 0, to 1e-7: formula 26.2.17 of Abramowitz and Stegun."""
    t = 1 / fma(x, TAIL_SCALE, 1)
    *lower, highest = TAIL_SERIES
    series = fma(t, highest, lower.pop())
    for coefficient in reversed(lower):
        series = fma(t, series, coefficient)
    return t * series * exp(-0.5 * x * x)
