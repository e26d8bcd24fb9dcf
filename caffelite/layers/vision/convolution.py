"""Convolution and its transpose."""

from collections.abc import Iterator
from math import prod

from caffelite import engine
from caffelite.engine import Shape, Tensor, Window, affine, canonical_axis, full
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.ops.narrowing import kept_quantized
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.layers.vision.geometry import check_sweep, per_axis
from caffelite.proto.caffe_pb2 import ConvolutionParameter


def convolution_windows(param: ConvolutionParameter, rank: int) -> tuple[Window, ...]:
    settings = {"kernel_size": None, "stride": 1, "dilation": 1, "pad": 0}
    return tuple(map(Window, *(per_axis(param, field, rank, default) for field, default in settings.items())))


def convolved_space(windows: tuple[Window, ...], space: Shape) -> Shape:
    """Caffe divides towards zero, so a window that is less than a stride too large still gives one output."""
    slack = [(size + 2 * w.pad - w.extent, w.stride) for w, size in zip(windows, space, strict=True)]
    if any(cells <= -stride for cells, stride in slack):
        raise ShapeError(f"a kernel that spans {tuple(w.extent for w in windows)} does not fit into {space}")
    return tuple(max(cells, 0) // stride + 1 for cells, stride in slack)


class Convolution(OpLayer, type="Convolution", bottoms=(1, None), tops=(1, None)):
    """Cross-correlation over all axes after `axis`, plus a bias. Several bottoms share the weights, each with a top."""

    param: ConvolutionParameter
    narrows = "by itself"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        param, shape = self.param, shapes[0]
        if len(shapes) != self.top_count:
            raise DefinitionError(f"each bottom needs a top, but there are {len(shapes)} and {self.top_count}")
        axis = canonical_axis(param.axis, shape)
        self.windows = convolution_windows(param, len(shape) - axis - 1)
        if not param.num_output:
            raise DefinitionError("num_output is missing")
        if not param.group or shape[axis] % param.group or param.num_output % param.group:
            raise DefinitionError(
                f"group {param.group} must divide both {shape[axis]} channels and num_output {param.num_output}"
            )
        yield Learned((*self.weight_channels(shape[axis]), *(w.size for w in self.windows)), param.weight_filler)
        if param.bias_term:
            yield Learned((param.num_output,), param.bias_filler)

    def weight_channels(self, channels: int) -> tuple[int, int]:
        return self.param.num_output, channels // self.param.group

    def convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        space = convolved_space(self.windows, x.shape[2:])
        check_sweep(self.windows, space, x.shape[1])
        return engine.Convolution(self.windows, space, self.param.group, self.direct)(x, weights)

    def value(self, *inputs: Tensor) -> list[Tensor]:
        return [self._value(x, *inputs[self.top_count :]) for x in inputs[: self.top_count]]

    def _value(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        axis, taps = canonical_axis(self.param.axis, x.shape), tuple(window.size for window in self.windows)
        channels, *space = x.shape[axis:]
        if (
            len(space) != len(taps)
            or channels % self.param.group
            or weights.shape != (*self.weight_channels(channels), *taps)
        ):
            raise ShapeError(
                f"a bottom with {channels} channels of size {tuple(space)} does not fit weights of shape "
                f"{weights.shape}. Check the input's shape, in which channels come before height and width"
            )
        y = self.convolve(kept_quantized(x.reshape(prod(x.shape[:axis]), channels, *space)), weights)
        if not all(space):  # the windows meet nothing but padding
            y = full(y.shape, 0)
        if bias is not None:
            y = affine(y, shift=bias.reshape(y.shape[1]).aligned(1, y.ndim))
        return y.reshape(*x.shape[:axis], *y.shape[1:])


class Deconvolution(Convolution, type="Deconvolution"):
    """The transpose of Convolution, plus a bias: a stride enlarges the image, and a pad trims the result."""

    def weight_channels(self, channels: int) -> tuple[int, int]:
        return channels, self.param.num_output // self.param.group

    def convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        check_sweep(self.windows, x.shape[2:], self.param.num_output)
        axes = zip(self.windows, x.shape[2:], per_axis(self.param, "output_pad", x.ndim - 2, 0), strict=True)
        space = tuple(w.reach(size) - 2 * w.pad + extra for w, size, extra in axes)
        if any(size < 1 for size in space):
            raise ShapeError(f"pad {tuple(w.pad for w in self.windows)} leaves nothing of the result")
        return engine.TransposedConvolution(self.windows, space, self.param.group, self.direct)(x, weights)


class DepthwiseConvolution(Convolution, type="DepthwiseConvolution"):
    """Another name for Convolution: `group` must be written out."""


class ConvolutionDepthwise(Convolution, type="ConvolutionDepthwise"):
    """A Convolution with one kernel for each channel, whatever `group` and `num_output` say."""

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        self.param.group = self.param.num_output = shapes[0][canonical_axis(self.param.axis, shapes[0])]
        return super().parameters(*shapes)
