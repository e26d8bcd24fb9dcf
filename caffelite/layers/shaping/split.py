"""The layer that a net inserts wherever a blob has several uses."""

from caffelite.engine import Tensor
from caffelite.layers.op_layer import OpLayer


class Split(OpLayer, type="Split", bottoms=1, tops=(1, None)):
    """Each top is the bottom, with a diff of its own."""

    shares_data = True

    def value(self, x: Tensor) -> list[Tensor]:
        return [x] * self.top_count
