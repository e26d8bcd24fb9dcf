"""Local response normalisation."""

from caffelite.engine import ChannelNorm, Pool, Tensor, Window, fma
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import check_sweep
from caffelite.proto.caffe_pb2 import LRNParameter


class LRN(OpLayer, type="LRN", bottoms=1, tops=1):
    """y = x (k + alpha * the mean of x² nearby) ^ -beta: across channels, or within each, where k is 1."""

    param: LRNParameter
    narrows = "by itself"

    def value(self, x: Tensor) -> Tensor:
        param, size = self.param, self.param.local_size
        if size % 2 == 0:
            raise DefinitionError(f"local_size must be odd, not {size}")
        if x.ndim != 4:
            raise ShapeError("the bottom must have 4 axes")
        window = Window(size, pad=size // 2)
        if param.norm_region == LRNParameter.ACROSS_CHANNELS:
            check_sweep([window], x.shape[1:2], x.shape[2] * x.shape[3])
            return ChannelNorm(size, param.alpha, param.beta, param.k)(x)
        check_sweep([window] * 2, x.shape[2:], x.shape[1])
        nearby = Pool(True, (window,) * 2, x.shape[2:], (window.pad,) * 2)
        return x * fma(nearby(x * x), param.alpha, 1) ** -param.beta
