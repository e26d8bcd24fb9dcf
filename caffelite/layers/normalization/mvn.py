"""Mean-variance normalisation."""

from caffelite.engine import Tensor, sqrt
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.normalization.batch_norm import standardized
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import MVNParameter


class MVN(OpLayer, type="MVN", bottoms=1, tops=1):
    """y = (x - mean) / (standard deviation + eps), in each channel of each item or `across_channels`.

    The top has at least 4 axes.
    """

    param: MVNParameter
    keeps = Keeps(bottoms=ALL)

    def value(self, x: Tensor) -> Tensor:
        x = x.aligned(0, max(4, x.ndim))
        axes = range(1 if self.param.across_channels else 2, x.ndim)
        if not self.param.normalize_variance:
            return x - x.mean(axes)
        return standardized(x, axes, lambda variance: sqrt(variance) + self.param.eps)
