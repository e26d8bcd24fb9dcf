"""The cost volume between two feature maps."""

from caffelite.engine import Shape, Tensor, Window, ceil_div, concatenate, pad, rearrange, slide, with_gradient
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
        margin = param.pad - param.max_displacement
        covered = tuple(length + 2 * margin for length in size)  # by the first bottom's patches
        if any(length < param.kernel_size for length in covered):
            raise ShapeError("the padded image is too small for max_displacement and kernel_size")
        radius = param.max_displacement // param.stride_2
        moves = Window(2 * radius + 1, dilation=param.stride_2, pad=radius * param.stride_2 + margin)
        checked_shape((batch, moves.size**2, *covered))
        checked_shape((batch, channels, *map(moves.reach, covered)))

        products = _dot_products(pad(first, 2, [margin] * 2, covered), second, moves)
        outputs = tuple(ceil_div(length - param.kernel_size + 1, param.stride_1) for length in covered)
        patches = slide(products, [Window(param.kernel_size, stride=param.stride_1)] * 2, outputs, axis=1)
        means = patches.sum(-1).sum(-1) / (channels * param.kernel_size**2)
        return rearrange(means, "n h w dy dx -> n (dy dx) h w")


def _dot_products(first: Tensor, second: Tensor, moves: Window) -> Tensor:
    """Of each pixel of `first` with each in its window of `second`, as (N, H, W, dy, dx)."""
    windows = _windows(second, moves, first.shape[2:])

    def gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
        """The chain rule would store a term for each channel of each product."""
        size = second.shape[2:]
        back = moves._replace(pad=moves.extent - 1 - moves.pad)
        arrived = _moved(_moved(dy, 1, moves, size[0]), 2, moves, size[1])
        terms = dy[:, None] * windows, arrived[:, None] * _windows(first, back, size)
        return [term.sum([4, 5]).reshape(*term.shape[:4]) for term in terms]

    return with_gradient((first[..., None, None] * windows).sum(1), [first, second], gradient)


def _windows(x: Tensor, window: Window, outputs: Shape) -> Tensor:
    """(N, C, *outputs, dy, dx). The window's pad may be negative."""
    padded = pad(x, 2, [window.pad] * 2, [window.reach(count) for count in outputs])
    return slide(padded, [window._replace(pad=0)] * 2, outputs)


def _moved(dy: Tensor, axis: int, moves: Window, size: int) -> Tensor:
    """dy (N, H, W, dy, dx), with each displacement along an axis applied to its own slice, and their order reversed."""
    taps = axis + 2
    slices = [pad(dy.along(taps, n, n + 1), axis, [n * moves.dilation - moves.pad], [size]) for n in range(moves.size)]
    return concatenate(slices[::-1], taps)
