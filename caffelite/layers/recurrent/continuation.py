"""The flags that tell a recurrent layer where its sequences begin."""

from caffelite.engine import Tensor, minimum, positions
from caffelite.engine.blob import checked_shape
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ContinuationIndicatorParameter


class ContinuationIndicator(OpLayer, type="ContinuationIndicator", bottoms=(0, 1), tops=1):
    """`time_step` x `batch_size` flags for LSTM's second bottom: a row of zeros, then ones. A bottom is not read."""

    param: ContinuationIndicatorParameter
    labels = (0,)

    def value(self, *unread: Tensor) -> Tensor:
        shape = self.param.time_step, self.param.batch_size
        if not all(shape):
            raise DefinitionError("time_step and batch_size must both be at least 1")
        return minimum(positions(checked_shape(shape), 0), 1).broadcast(shape)
