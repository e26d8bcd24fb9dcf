"""Repeating a blob."""

from caffelite.engine import Tensor, canonical_axis
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import TileParameter


class Tile(OpLayer, type="Tile", bottoms=1, tops=1):
    """The whole bottom, `tiles` times over along `axis`."""

    param: TileParameter

    def value(self, x: Tensor) -> Tensor:
        axis, tiles = canonical_axis(self.param.axis, x.shape), self.param.tiles
        if tiles < 1:
            raise DefinitionError(f"tiles must be at least 1, not {tiles}")
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        copies = x.reshape(*before, 1, size, *after).broadcast((*before, tiles, size, *after))
        return copies.reshape(*before, tiles * size, *after)
