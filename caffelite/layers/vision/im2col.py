"""A convolution's patches as a blob."""

from math import prod

from caffelite.engine import Tensor, canonical_axis, slide
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.convolution import convolution_windows, convolved_space
from caffelite.layers.vision.geometry import check_sweep
from caffelite.proto.caffe_pb2 import ConvolutionParameter


class Im2col(OpLayer, type="Im2col", bottoms=1, tops=1):
    """Each window of a convolution as one pixel, with a channel for every tap of every channel of the bottom."""

    param: ConvolutionParameter

    def value(self, x: Tensor) -> Tensor:
        first = canonical_axis(self.param.axis, x.shape) + 1
        windows = convolution_windows(self.param, x.ndim - first)
        space = convolved_space(windows, x.shape[first:])
        check_sweep(windows, space, x.shape[first - 1])
        taps = slide(x, windows, space, axis=first)
        columns = taps.transpose(*range(first), *range(x.ndim, taps.ndim), *range(first, x.ndim))
        return columns.reshape(*x.shape[: first - 1], prod(columns.shape[first - 1 : x.ndim]), *space)
