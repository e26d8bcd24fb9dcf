"""Scaling to unit length."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, sqrt
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import FillerParameter, NormalizeParameter


class Normalize(OpLayer, type="Normalize", bottoms=1, tops=1):
    """y = scale * x / sqrt(sum(x²) + eps), summed over an item or, without `across_spatial`, a pixel's channels."""

    param: NormalizeParameter
    narrows = "by itself"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        filler = self.param.scale_filler if self.param.HasField("scale_filler") else FillerParameter(value=1)
        yield Learned(() if self.param.channel_shared else shapes[0][1:2], filler)

    def value(self, x: Tensor, scale: Tensor) -> Tensor:
        if x.ndim < 2 or scale.count not in (1, x.shape[1]):
            raise ShapeError(f"the bottom must have a batch axis and channels that fit {scale.count} scale(s)")
        squares = (x * x).sum(range(1, x.ndim) if self.param.across_spatial else [1])
        return x * (1 / sqrt(squares + self.param.eps)) * scale.aligned(1, x.ndim)
