"""Using a blob up."""

from caffelite.engine import Tensor
from caffelite.layers.op_layer import OpLayer


class Silence(OpLayer, type="Silence", bottoms=(1, None), tops=0):
    """Keeps its bottoms from being outputs of the net. Their gradient is zero."""

    def value(self, *xs: Tensor) -> list[Tensor]:
        return []
