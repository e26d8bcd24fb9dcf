"""The last step of a squeeze-and-excitation block."""

from caffelite.engine import Tensor
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import OpLayer


class Axpy(OpLayer, type="Axpy", bottoms=3, tops=1):
    """a * x + y, for bottoms a, x and y, where a has one value for each channel of each item."""

    narrows = "by itself"

    def value(self, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if x.shape != y.shape or a.shape[:2] != x.shape[:2] or any(size != 1 for size in a.shape[2:]):
            raise ShapeError("the last two bottoms must have one shape, and the first a value for each of its channels")
        return a.reshape(*x.shape[:2]).aligned(0, x.ndim) * x + y
