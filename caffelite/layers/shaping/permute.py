"""Reordering axes and channels."""

from caffelite.engine import Tensor
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import PermuteParameter, ShuffleChannelParameter


class Permute(OpLayer, type="Permute", bottoms=1, tops=1):
    """Axis i of the top is axis `order[i]` of the bottom. The axes that are not listed follow."""

    param: PermuteParameter

    def value(self, x: Tensor) -> Tensor:
        order = list(self.param.order)
        rest = [axis for axis in range(x.ndim) if axis not in order]
        if len(order) + len(rest) != x.ndim:
            raise DefinitionError(f"order {order} must name different axes, each less than {x.ndim}")
        return x.transpose(*order, *rest)


class ShuffleChannel(OpLayer, type="ShuffleChannel", bottoms=1, tops=1):
    """Interleaves `group` runs of channels: the first of each run, then the second of each, and so on."""

    param: ShuffleChannelParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        groups = self.param.group
        if x.ndim < 2 or not groups or x.shape[1] % groups:
            raise DefinitionError(f"group {groups} must divide the channels of shape {x.shape}")
        batch, channels, *space = x.shape
        pixels = x.transpose(0, *range(2, x.ndim), 1).reshape(batch, *space, groups, channels // groups)
        shuffled = pixels.transpose(*range(x.ndim - 1), x.ndim, x.ndim - 1).reshape(batch, *space, channels)
        return shuffled.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
