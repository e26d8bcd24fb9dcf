"""Joining blobs along an axis."""

from caffelite.engine import Tensor, concatenate
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ConcatParameter


class Concat(OpLayer, type="Concat", bottoms=(1, None), tops=1):
    """The bottoms one after another along `axis`."""

    param: ConcatParameter

    def value(self, *xs: Tensor) -> Tensor:
        if self.param.HasField("axis") and self.param.HasField("concat_dim"):
            raise DefinitionError("give either axis or concat_dim, not both")
        return concatenate(xs, self.param.concat_dim if self.param.HasField("concat_dim") else self.param.axis)
