"""A learned blob as a top."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import ParameterParameter


class Parameter(OpLayer, type="Parameter", bottoms=0, tops=1):
    """The top is a learned blob of the given `shape`, which starts at zero."""

    param: ParameterParameter

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        shape = tuple(self.param.shape.dim)
        if min(shape, default=0) < 0:
            raise DefinitionError(f"shape {shape} has a negative size")
        yield Learned(shape)

    def value(self, learned: Tensor) -> Tensor:
        return learned
