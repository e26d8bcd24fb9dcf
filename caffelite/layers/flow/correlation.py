"""The cost volume between two feature maps."""

from caffelite.engine import Tensor, Window, ceil_div, pad, rearrange, slide
from caffelite.engine.blob import checked_shape
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import CorrelationParameter


class Correlation(OpLayer, type="Correlation", bottoms=2, tops=1):
    """How well each patch of the first bottom matches the patches around it in the second.

    With r = `max_displacement` // `stride_2`, channel (dy + r)(2r + 1) + dx + r is the mean, over the channels and the
    patch, of the first bottom times the second one displaced by (dy, dx) `stride_2`.
    """

    param: CorrelationParameter

    def value(self, first: Tensor, second: Tensor) -> Tensor:
        param, (batch, channels, *size) = self.param, image_shape(first.shape)
        if param.kernel_size % 2 == 0 or not param.HasField("max_displacement"):
            raise DefinitionError("give an odd kernel_size, and max_displacement")
        if not param.stride_1 or not param.stride_2:
            raise DefinitionError("stride_1 and stride_2 must not be 0")
        if second.shape != first.shape or not channels:
            raise ShapeError("the bottoms must have the same shape, with at least one channel")
        start = param.max_displacement - param.pad
        covered = tuple(length - 2 * start for length in size)  # by the first bottom's patches
        if any(length < param.kernel_size for length in covered):
            raise ShapeError("the padded image is too small for max_displacement and kernel_size")
        outputs = tuple(ceil_div(length - param.kernel_size + 1, param.stride_1) for length in covered)
        radius = param.max_displacement // param.stride_2
        reach = radius * param.stride_2
        checked_shape((batch, (2 * radius + 1) ** 2, *covered))
        checked_shape((batch, channels, *(length + 2 * reach for length in covered)))

        first = pad(first, 2, [-start] * 2, covered)
        second = pad(second, 2, [reach - start] * 2, [length + 2 * reach for length in covered])
        displaced = slide(second, [Window(2 * radius + 1, dilation=param.stride_2)] * 2, covered)
        patch = [Window(param.kernel_size, stride=param.stride_1)] * 2
        products = slide(first[..., None, None], patch, outputs) * slide(displaced, patch, outputs)
        means = products.sum(1).sum(-1).sum(-1) / (channels * param.kernel_size**2)
        return rearrange(means, "n h w dy dx -> n (dy dx) h w")
