"""Mirroring images."""

from caffelite.engine import Tensor
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import FlipParameter


class Flip(OpLayer, type="Flip", bottoms=1, tops=1):
    """Mirrors each image from left to right, from top to bottom, or both."""

    param: FlipParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise ShapeError("the bottom must have four axes: batch, channels, height and width")
        down = -1 if self.param.flip_height else 1
        across = -1 if self.param.flip_width else 1
        return x[:, :, ::down, ::across]
