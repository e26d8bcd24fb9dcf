"""The activation of YOLOv4."""

from caffelite.engine import Tensor, exp, minimum
from caffelite.layers.op_layer import Elementwise


class Mish(Elementwise, type="Mish"):
    """y = x tanh(log(1 + exp(x)))."""

    def formula(self, x: Tensor) -> Tensor:
        e = exp(minimum(x, 20))  # from there on the tanh is 1, and the square below would soon overflow
        n = e * (e + 2)
        return x * (n / (n + 2))
