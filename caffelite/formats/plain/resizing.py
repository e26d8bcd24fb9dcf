"""Rules for resizing. Along each axis it is a matrix, and the usual matrices are those of a Deconvolution."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from caffelite.engine import Shape
from caffelite.formats.plain import forms
from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.rules import definition_of, evaluate, rule
from caffelite.layers import Layer
from caffelite.layers.vision.geometry import per_axis
from caffelite.layers.vision.resampling import Upsample
from caffelite.proto.caffe_pb2 import InterpParameter, LayerParameter

_WEIGHT_ERROR = 1e-4
"""A layer finds its weights from positions in float32, which along a few thousand pixels are this far off."""


@rule("Upsample")
def upsample(net: Builder, layer: Upsample, x: str, mask: str | None = None) -> str:
    return _repeated(net, x, [layer.repeats] * 2) if mask is None else _unpooled(net, x, mask, net.wanted[0][2:])


def _unpooled(net: Builder, x: str, mask: str, size: Shape) -> str:
    """Each value fills its window, and stays only in the cell whose place equals its mask."""
    window = _window_of(net, mask, size)
    missing = [new - old * side for new, old, side in zip(size, net.shapes[x][2:], window, strict=True)]
    values, places = (forms.zero_padded(net, _repeated(net, blob, window), [0, 0], missing) for blob in (x, mask))
    offsets = net.add("Bias", places, weights=[-np.arange(prod(size)).reshape(size)], axis=2, num_axes=2)
    net.freeze()
    chosen = net.add("ReLU", forms.affine(net, net.add("AbsVal", offsets), -1, 1))
    return forms.product(net, values, chosen)


def _window_of(net: Builder, mask: str, size: Shape) -> list[int]:
    """That of the pooling which made the mask, if its windows tile an image of this size."""
    maker = net.maker(mask)
    if maker and maker.type == "Crop" and not any(maker.crop_param.offset):
        maker = net.maker(maker.bottom[0])
    if maker and maker.type == "Pooling" and net.shapes[maker.bottom[0]][2:] == size:
        kernel, stride, pad = (
            list(per_axis(maker.pooling_param, field, 2, default))
            for field, default in (("kernel_size", 0), ("stride", 1), ("pad", 0))
        )
        if kernel == stride and not any(pad):
            return kernel
    raise NoRewrite("a mask that is not from windows which tile the top")


def _repeated(net: Builder, x: str, times: list[int]) -> str:
    return forms.filtered(net, x, np.ones(times), transposed=True, stride=times) if max(times) > 1 else x


@rule("Interp")
def interp(net: Builder, layer: Layer, x: str, like: str | None = None) -> str:
    param, (batch, channels, *size) = layer.param, net.shapes[x]
    kept = (batch, channels, *(length + param.pad_beg + param.pad_end for length in size))
    x = forms.cropped(net, x, [0, 0, -param.pad_beg, -param.pad_beg], kept)
    return _resized(
        net, x, LayerParameter(type="Interp", interp_param=InterpParameter(method=param.method)), net.wanted[0][2:]
    )


@rule("Resample")
def resample(net: Builder, layer: Layer, x: str, like: str | None = None) -> str:
    return _resized(net, x, definition_of(layer), net.wanted[0][2:])


@rule("Accum")
def accum(net: Builder, layer: Layer, *xs: str) -> str:
    sources = xs[:-1] if layer.param.have_reference else xs
    parts = [_resized(net, x, LayerParameter(type="Interp"), net.wanted[0][2:]) for x in sources]
    return net.add("Concat", *parts) if len(parts) > 1 else parts[0]


class _Enlargement(NamedTuple):
    """A Deconvolution along one axis."""

    kernel: forms.Weights
    stride: int
    pad: int
    repeats_edges: bool = False
    """Whether the first and the last pixel are doubled beforehand."""

    def matrix(self, length: int) -> forms.Weights:
        sources = np.clip(np.arange(-1, length + 1), 0, length - 1) if self.repeats_edges else np.arange(length)
        whole = np.zeros(((len(sources) - 1) * self.stride + len(self.kernel), length))
        for place, source in enumerate(sources):
            whole[place * self.stride :][: len(self.kernel), source] += self.kernel
        return whole[self.pad : len(whole) - self.pad]


def _enlargements(old: int, new: int) -> Iterator[_Enlargement]:
    """Nearest, bilinear by pixel centres, and bilinear with fixed corners, as far as the lengths allow them."""
    if new % old == 0:
        factor = new // old
        yield _Enlargement(np.ones(factor), factor, 0)
        yield _Enlargement(_triangle(2 * factor - factor % 2, factor), factor, factor // 2 + factor, repeats_edges=True)
    if new > old > 1 and (new - 1) % (old - 1) == 0:
        factor = (new - 1) // (old - 1)
        yield _Enlargement(_triangle(2 * factor - 1, factor), factor, factor - 1)


def _triangle(taps: int, reach: int) -> forms.Weights:
    return 1 - abs(np.arange(taps) - (taps - 1) / 2) / reach


def _resized(net: Builder, x: str, resizer: LayerParameter, size: Shape) -> str:
    matrices = [_matrix(resizer, old, new) for old, new in zip(net.shapes[x][2:], size, strict=True)]
    down, across = steps = [_step(matrix) for matrix in matrices]
    if down and across:
        return forms.subsampled(net, x, steps)
    ways = [way for way in map(_enlargement, matrices) if way]
    if len(ways) < 2:
        for axis, matrix in enumerate(matrices, 2):
            x = x if steps[axis - 2] == 1 else forms.mixed(net, x, axis, matrix)
        return x
    for axis, way in enumerate(ways, 2):
        if way.repeats_edges:
            x = forms.extended(net, x, axis, 1, 1, "edge")
    kernels, strides, pads, _ = zip(*ways, strict=True)
    return forms.filtered(net, x, np.outer(*kernels), transposed=True, stride=strides, pad=pads)


def _matrix(resizer: LayerParameter, old: int, new: int) -> forms.Weights:
    """What the layer does along one axis, from its results for single pixels."""
    param = resizer.interp_param if resizer.type == "Interp" else resizer.resample_param
    param.height, param.width = new, 1
    return evaluate(resizer, forms.identity(old)[None, :, :, None])[0, :, :, 0].T


def _equal(a: forms.Weights, b: forms.Weights) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=_WEIGHT_ERROR)


def _enlargement(matrix: forms.Weights) -> _Enlargement | None:
    new, old = matrix.shape
    return next((way for way in _enlargements(old, new) if _equal(way.matrix(old), matrix)), None)


def _step(matrix: forms.Weights) -> int:
    """n if the matrix picks every nth pixel, and else 0."""
    new, old = matrix.shape
    step = int(matrix[1].argmax()) if new > 1 else old
    return step if step and _equal(forms.identity(old)[::step], matrix) else 0
