"""The functions of one value that OpenCV has as layer types, and Caffe has not."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffelite.dnn.lenient import facts_of
from caffelite.engine import Array, Blob, Tensor, equal, exp, maximum, minimum, sign, sqrt, tanh, truncate, where
from caffelite.layers import Layer
from caffelite.layers.op_layer import Elementwise


def _floor(x: Tensor) -> Tensor:
    return truncate(x) - (truncate(x) > x)


def _round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    below = _floor(x)
    is_odd = below - 2 * _floor(below * 0.5)
    return below + where(equal(x - below, 0.5), is_odd, x - below > 0.5)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return minimum(maximum(alpha * x + beta, 0), 1)


def _celu(x: Tensor, alpha: float = 1) -> Tensor:
    return where(x > 0, x, alpha * (exp(x / alpha) - 1))


def _selu(x: Tensor, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * where(x > 0, x, alpha * (exp(x) - 1))


def _shrink(x: Tensor, bias: float = 0, lambd: float = 0.5) -> Tensor:
    return where(x > lambd, x - bias, where(x < -lambd, x + bias, 0))


def _thresholded_relu(x: Tensor, alpha: float = 1) -> Tensor:
    return where(x > alpha, x, 0)


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float32])(x)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Ceil": lambda x: -_floor(-x),
    "Celu": _celu,
    "Floor": _floor,
    "GeluApproximation": lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Not": lambda x: _floor(1 - x),
    "Reciprocal": lambda x: 1 / x,
    "Round": _round,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sign": sign,
    "Softsign": lambda x: x / (1 + maximum(x, -x)),
    "Sqrt": sqrt,
    "ThresholdedRelu": _thresholded_relu,
}
"""By type. The arguments after x are the layer's settings."""

IN_NUMPY: dict[str, Callable[[Array], Any]] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": _erf,
    "Gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Tan": np.tan,
}
"""Those for which the engine has no ops."""


class Formula(Elementwise, type="dnn.Formula"):
    def formula(self, x: Tensor) -> Tensor:
        facts = facts_of(self)
        return FORMULAS[facts["function"]](x, **facts["arguments"])


class InNumpy(Layer, type="dnn.InNumpy", bottoms=1, tops=1):
    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        top[0].reshape_like(bottom[0])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        with np.errstate(all="ignore"):
            top[0].assign(IN_NUMPY[facts_of(self)["function"]](bottom[0].peek()))
