"""The same elements in another shape."""

from math import prod

from caffelite.engine import Tensor, canonical_axis
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import FlattenParameter


class Flatten(OpLayer, type="Flatten", bottoms=1, tops=1):
    """Merges the axes from `axis` to `end_axis`, both included."""

    param: FlattenParameter
    shares_data = True

    def value(self, x: Tensor) -> Tensor:
        start, end = canonical_axis(self.param.axis, x.shape), canonical_axis(self.param.end_axis, x.shape) + 1
        if start > end:
            raise DefinitionError(f"axis {self.param.axis} comes after end_axis {self.param.end_axis}")
        return x.reshape(*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:])
