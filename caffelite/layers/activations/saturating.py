"""The S-shaped activations."""

from caffelite.engine import Tensor, sigmoid, tanh
from caffelite.layers.op_layer import Elementwise


class Sigmoid(Elementwise, type="Sigmoid"):
    """y = 1 / (1 + exp(-x))."""

    def formula(self, x: Tensor) -> Tensor:
        return sigmoid(x)


class TanH(Elementwise, type="TanH"):
    """y = tanh(x)."""

    def formula(self, x: Tensor) -> Tensor:
        return tanh(x)
