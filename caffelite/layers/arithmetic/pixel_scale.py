"""Scaling all of a pixel's channels by one number."""

from caffelite.engine import Tensor
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import OpLayer


class ChannelScale(OpLayer, type="ChannelScale", bottoms=2, tops=1):
    """x (N, C, ...) times factors (N, 1, ...), which all channels share."""

    def value(self, x: Tensor, factors: Tensor) -> Tensor:
        if x.ndim < 2 or factors.shape[:1] != x.shape[:1] or factors.count * x.shape[1] != x.count:
            raise ShapeError("the second bottom must have one factor for each pixel of the first")
        return x * factors.reshape(x.shape[0], 1, *x.shape[2:])
