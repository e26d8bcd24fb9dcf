"""Local response normalisation."""

from math import prod

from caffelite.engine import ChannelNorm, Pool, Tensor, Window, fma
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import check_sweep
from caffelite.proto.caffe_pb2 import LRNParameter


class LRN(OpLayer, type="LRN", bottoms=1, tops=1):
    """y = x (k + alpha * the mean of x² nearby) ^ -beta: across channels, or within each, where k is 1."""

    param: LRNParameter
    keeps = Keeps(bottoms=ALL, only_derived=True)
    narrows = "by itself"

    def value(self, x: Tensor) -> Tensor:
        param, size = self.param, self.param.local_size
        if size % 2 == 0:
            raise DefinitionError(f"local_size must be odd, not {size}")
        if x.ndim < 3:
            raise ShapeError("the bottom needs a batch axis, a channel axis and at least one more")
        window, (_, channels, *space) = Window(size, pad=size // 2), x.shape
        if param.norm_region == LRNParameter.ACROSS_CHANNELS:
            check_sweep([window], (channels,), prod(space))
            image = x.reshape(*x.shape[:2], prod(space[:-1]), space[-1])
            return ChannelNorm(size, param.alpha, param.beta, param.k)(image).reshape(*x.shape)
        windows = (window,) * len(space)
        check_sweep(windows, x.shape[2:], channels)
        nearby = Pool(True, windows, x.shape[2:], (window.pad,) * len(space))
        return x * fma(nearby(x * x), param.alpha, 1) ** -param.beta
