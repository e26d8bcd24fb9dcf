"""Mirroring images."""

from caffelite.engine import Tensor, canonical_axis
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import FlipParameter


class Flip(OpLayer, type="Flip", bottoms=1, tops=1):
    """Mirrors each image from left to right, from top to bottom, or both. With `axis`, it reverses those axes."""

    param: FlipParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        if self.param.axis:
            if self.param.HasField("flip_width") or self.param.HasField("flip_height"):
                raise DefinitionError("axis is in place of flip_width and flip_height")
            axes = {canonical_axis(axis, x.shape) for axis in self.param.axis}
            return x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim))]
        if x.ndim != 4:
            raise ShapeError("the bottom must have four axes: batch, channels, height and width")
        down = -1 if self.param.flip_height else 1
        across = -1 if self.param.flip_width else 1
        return x[:, :, ::down, ::across]
