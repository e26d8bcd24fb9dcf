"""The length of each pixel's vector."""

from caffelite.engine import Tensor, sqrt, with_gradient
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape

_EPS = 1e-9


class Magnitude(OpLayer, type="ChannelNorm", bottoms=1, tops=1):
    """The root of the sum of squares over the channels, as (N, 1, H, W). At 0 its gradient is 0."""

    def value(self, x: Tensor) -> Tensor:
        image_shape(x.shape)
        return with_gradient(sqrt((x * x).sum([1])), [x], lambda y, dy: [x * (dy / (y + _EPS))])
