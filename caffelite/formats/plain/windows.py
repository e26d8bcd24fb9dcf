"""Rules for convolutions, poolings and padding."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from caffelite.engine import Window, ceil_div
from caffelite.formats.plain import bvlc, forms
from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.rules import definition_of, rule, weights_of
from caffelite.layers.shaping.pad import Pad
from caffelite.layers.vision.convolution import Convolution
from caffelite.layers.vision.geometry import per_axis
from caffelite.layers.vision.pooling import Pooling
from caffelite.layers.vision.resampling import Padding
from caffelite.proto.caffe_pb2 import ConvolutionParameter, PadParameter, PoolingParameter

_BESIDES_WINDOWS = "num_output", "bias_term", "group", "weight_filler", "bias_filler", "engine", "axis"


@rule("Convolution", "Deconvolution", "DepthwiseConvolution", "ConvolutionDepthwise")
def convolution(net: Builder, layer: Convolution, *xs: str) -> list[str] | None:
    if layer.type in bvlc.TYPES and all(bvlc.has_field(field) for field, _ in layer.param.ListFields()):
        return None
    definition, windows, (kernels, *bias) = definition_of(layer), layer.windows, weights_of(layer)
    if layer.type == "Deconvolution":  # taps of zero at the kernel's end lengthen the result
        extras = per_axis(layer.param, "output_pad", len(windows), 0)
        taps = [(0, ceil_div(extra, w.dilation)) for extra, w in zip(extras, windows, strict=True)]
        kernels = np.pad(kernels, [(0, 0), (0, 0), *taps])
    else:
        definition.type = "Convolution"
    param = ConvolutionParameter(
        **{field.name: value for field, value in layer.param.ListFields() if field.name in _BESIDES_WINDOWS},
        **forms.per_axis("kernel_size", kernels.shape[2:]),
        **forms.per_axis("stride", [w.stride for w in windows], 1),
        **forms.per_axis("pad", [w.pad for w in windows], 0),
        **forms.per_axis("dilation", [w.dilation for w in windows], 1),
    )
    definition.convolution_param.CopyFrom(param)
    ys = net.put(definition, xs, len(xs), [kernels, *bias])
    return [forms.cropped(net, y, [0] * len(shape), shape) for y, shape in zip(ys, net.wanted, strict=True)]


@rule("Padding")
def padding(net: Builder, layer: Padding, x: str) -> str:
    return forms.zero_padded(net, x, [layer.param.pad_beg] * 2, [layer.param.pad_end] * 2)


@rule("Pad")
def pad_axes(net: Builder, layer: Pad, x: str) -> str:
    param, shape = layer.param, net.shapes[x]
    first = len(shape) - len(param.before)
    before, after = [0] * first + list(param.before), [0] * first + list(param.after)
    if param.mode != PadParameter.CONSTANT:
        for axis in range(first, len(shape)):
            x = forms.extended(net, x, axis, before[axis], after[axis], PadParameter.Mode.Name(param.mode).lower())
        return x
    x = forms.zero_padded(net, x, before[2:], after[2:])
    for axis, size in enumerate(shape[:2]):
        if before[axis] or after[axis]:
            x = forms.mixed(net, x, axis, np.pad(forms.identity(size), [(before[axis], after[axis]), (0, 0)]))
    if param.value:
        margins = list(zip(param.before, param.after, strict=True))
        frame = np.pad(np.zeros(shape[first:]), margins, constant_values=param.value)
        x = net.add("Bias", x, weights=[frame], axis=first, num_axes=-1)
        net.freeze()
    return x


class _Sweep(NamedTuple):
    """A pooling along one axis."""

    window: Window
    pad_after: int
    length: int
    outputs: int

    def start(self, number: int) -> int:
        return number * self.window.stride - self.window.pad

    def divisors(self, pad_after: int) -> forms.Weights:
        """An average counts the padding, but not what lies beyond it."""
        end = self.length + pad_after
        return np.array([min(end - self.start(number), self.window.size) for number in range(self.outputs)])

    def even_pad(self) -> int:
        """The least pad for both sides with which BVLC's windows include all of these."""
        size, stride, first = self.window.size, self.window.stride, self.window.pad
        for skipped, pad in enumerate(range(first, size, stride)):
            last = min(ceil_div(self.length + 2 * pad - size, stride), (self.length + pad - 1) // stride)
            if last + 1 >= skipped + self.outputs:
                return pad
        raise NoRewrite("a window that lies wholly outside the image")


@rule("Pooling")
def pooling(net: Builder, layer: Pooling, x: str) -> list[str] | None:
    shape = net.shapes[x]
    if layer.param.global_pooling and len(net.wanted) == 1:
        image = x if len(shape) == 4 else forms.reshaped(net, x, (*shape[:2], 1, prod(shape[2:])))
        return [
            forms.reshaped(net, net.add("Pooling", image, pool=layer.param.pool, global_pooling=True), net.wanted[0])
        ]
    sweeps = list(map(_Sweep, *layer.windows(shape[2:]), shape[2:], net.wanted[0][2:]))
    if len(shape) == 4:
        return None if _is_plain(layer.param, sweeps) else _pooled(net, x, layer.param.pool, sweeps, len(net.wanted))
    if len(net.wanted) > 1 or layer.param.pool == PoolingParameter.STOCHASTIC:
        raise NoRewrite(f"a mask or STOCHASTIC, with {len(shape)} axes")
    for axis, sweep in enumerate(sweeps, 2):  # maxima and averages may be taken one axis at a time
        rest = prod(shape[axis + 1 :])
        image = forms.reshaped(net, x, (shape[0], prod(net.wanted[0][1:axis]), sweep.length, rest))
        (x,) = _pooled(net, image, layer.param.pool, [sweep, _Sweep(Window(1), 0, rest, rest)], 1)
    return [forms.reshaped(net, x, net.wanted[0])]


def _is_plain(param: PoolingParameter, sweeps: Sequence[_Sweep]) -> bool:
    """BVLC needs pad_h and pad_w together, and its average of an empty window is NaN."""
    if any(bvlc.foreign_fields(param)) or param.HasField("pad_h") != param.HasField("pad_w"):
        return False
    return param.pool == PoolingParameter.MAX or all(sweep.start(sweep.outputs - 1) < sweep.length for sweep in sweeps)


def _pooled(net: Builder, x: str, method: int, sweeps: Sequence[_Sweep], tops: int) -> list[str]:
    """BVLC's pooling, which pads evenly and rounds up, without the windows that this adds."""
    pads = [sweep.even_pad() for sweep in sweeps]
    if not any(pads) and any(s.window.reach(s.outputs) < s.length <= s.start(s.outputs) for s in sweeps):
        # Rounding up would add an empty window, so the cells that no window reads go first.
        read = [min(sweep.window.reach(sweep.outputs), sweep.length) for sweep in sweeps]
        x = forms.cropped(net, x, [0] * 4, (*net.shapes[x][:2], *read))
    settings: dict[str, Any] = {
        "pool": method,
        **forms.pooling_setting("kernel_size", [sweep.window.size for sweep in sweeps]),
        **forms.pooling_setting("stride", [sweep.window.stride for sweep in sweeps], 1),
        **forms.pooling_setting("pad", pads, 0),
    }
    starts = [0, 0, *((pad - s.window.pad) // s.window.stride for s, pad in zip(sweeps, pads, strict=True))]
    shape = (*net.shapes[x][:2], *(sweep.outputs for sweep in sweeps))
    ys = [forms.cropped(net, y, starts, shape) for y in net.add_many(tops, "Pooling", x, **settings)]
    factors = np.outer(*(s.divisors(pad) / s.divisors(s.pad_after) for s, pad in zip(sweeps, pads, strict=True)))
    if method == PoolingParameter.AVE and (factors != 1).any():
        ys = [net.add("Scale", *ys, weights=[factors], axis=2, num_axes=2)]
        net.freeze()
    return ys
