"""Checking a layer's forward pass against a reference, in any precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite.layers import OpLayer
from caffelite.net import Net
from caffelite.net.precision import INTEGERS, Scales
from caffelite.proto import read_layer
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter
from caffelite.testing.comparison import ELEMENTWISE, Tolerance, assert_close
from caffelite.testing.gradients import Doubles

_FLOATS = {"f64": (53, -1074), "f32": (24, -149), "bf16": (8, -133), "f16": (11, -24)}
"""The significant bits, and the exponent of the smallest number."""
_F64_GAIN = 1e-6
"""Of the nine digits that f64 has over f32, a test asks for six."""

Range = tuple[float, float]


@dataclass(frozen=True)
class Format:
    """A precision and, for integers, the kind of steps. It rounds in NumPy, so it shares no code with the kernels."""

    precision: str
    powers_of_two: bool = False

    def __str__(self) -> str:
        return self.precision + "-Q" * self.powers_of_two

    def step(self, span: Range) -> float:
        """The distance between the integers of a blob with this range."""
        return Scales({"": span}, self.powers_of_two).format("", INTEGERS[self.precision])[1]

    def rounded(self, x: Doubles, span: Range) -> Doubles:
        """The nearest values that a blob can hold."""
        if self.precision in INTEGERS:
            return _multiples(x, self.step(span))
        bits, least = _FLOATS[self.precision]
        return _multiples(x, np.ldexp(1.0, np.maximum(np.frexp(x)[1] - bits, least)))

    def rounded_parameter(self, x: Doubles) -> Doubles:
        """Weights have a step for each output channel. Biases and other vectors stay in float."""
        if x.ndim < 2 or self.precision not in INTEGERS:
            return x if x.ndim < 2 else self.rounded(x, _span(x))
        return np.array([self.rounded(row, (-abs(row).max(), 0)) for row in x])

    def tolerance(self, in_f32: Tolerance, span: Range) -> Tolerance:
        """What a result may be off by, when the reference was given the same rounded inputs."""
        if self.precision in INTEGERS:  # half a step for rounding the result, and half for the float32 work before it
            return Tolerance(absolute=self.step(span), mismatches=in_f32.mismatches)
        if self.precision == "f64":
            parts = {part: getattr(in_f32, part) * _F64_GAIN for part in ("absolute", "relative", "of_peak")}
            return replace(in_f32, **parts)
        if self.precision == "f32":
            return in_f32
        bits, least = _FLOATS[self.precision]  # the work is in float32, and its result is rounded once
        return replace(in_f32, absolute=in_f32.absolute + 2.0 ** (least - 1), relative=in_f32.relative + 2.0**-bits)


FORMATS = *map(Format, _FLOATS), *(Format(name, fixed) for name in INTEGERS for fixed in (False, True))


def check_forward(
    definition: LayerParameter | str,
    bottoms: Sequence[ArrayLike],
    reference: Callable[..., Any],
    tolerance: Tolerance = ELEMENTWISE,
    *,
    parameters: Sequence[ArrayLike] = (),
    tops: int = 1,
    format: Format = Format("f32"),
) -> None:
    """Run a layer as a net of its own, against `reference(layer, *bottoms, *parameters)`, or raise AssertionError.

    The reference gets 64-bit copies of the rounded inputs, and returns an array or a list of them. `tolerance` is for
    f32, and those of the other precisions follow from it. Without `parameters`, the layer's fillers give them.
    """
    __tracebackhide__ = True
    xs = [np.asarray(x, np.float64) for x in bottoms]
    proto = _net_around(read_layer(definition), xs, tops)
    inputs, outputs = proto.layer[0].top, proto.layer[1].top
    plain = Net(proto).wiring.layers[-1]
    narrows = isinstance(plain, OpLayer) and bool(plain.narrows)
    rounding = format if narrows or format.precision == "f64" else Format("f32")

    span = _span(*xs)
    xs = [rounding.rounded(x, span) for x in xs]
    weights = [
        rounding.rounded_parameter(np.asarray(w, np.float64)) for w in parameters or [b.data for b in plain.blobs]
    ]
    result = reference(plain, *xs, *weights)
    ys = [np.asarray(y, np.float64) for y in (result[:tops] if isinstance(result, list) else [result])]

    picks = isinstance(plain, OpLayer) and plain.only_picks
    spans = dict.fromkeys(inputs, span) | {
        name: span if picks else _span(y) for name, y in zip(outputs, ys, strict=True)
    }
    net = Net(proto, precision=format.precision, scales=Scales(spans, format.powers_of_two))
    for blob, values in zip(
        [*(net.blobs[name] for name in inputs), *net.wiring.layers[-1].blobs], xs + weights, strict=True
    ):
        blob.assign(values)
    actual = net.forward()
    for name, y in zip(outputs, ys, strict=True):
        what, top = f"{name} of {plain!r} in {format}", actual[name].astype(np.float64)
        assert_close(top, y, rounding.tolerance(tolerance, spans[name]), what)
        assert_close(top, rounding.rounded(top, spans[name]), Tolerance(relative=2.0**-22), f"the rounding of {what}")


def _net_around(layer: LayerParameter, bottoms: Sequence[Doubles], tops: int) -> NetParameter:
    net = NetParameter()
    source = net.layer.add(name="inputs", type="Input", top=[f"bottom {n}" for n in range(len(bottoms))])
    for x in bottoms:
        source.input_param.shape.add(dim=x.shape)
    net.layer.append(layer)
    net.layer[1].bottom[:], net.layer[1].top[:] = source.top, [f"top {n}" for n in range(tops)]
    return net


def _span(*arrays: Doubles) -> Range:
    return min(float(x.min(initial=0)) for x in arrays), max(float(x.max(initial=0)) for x in arrays)


def _multiples(x: Doubles, step: Doubles | float) -> Doubles:
    return np.asarray(np.rint(x / step) * step)
