"""The layers that nets from PyTorch need."""

import math

import numpy as np

from tests.layers.harness import Case, Differentiable, InPlace

WIDE = np.linspace(-7.1, 7.3, 60).reshape(2, 3, 10)
EXTREMES = Case(np.array([-1e30, -1e4, -9, 0, 9, 1e4, 1e30]), smooth=False)


class TestGELU(InPlace):
    type, field = "GELU", "gelu_param"
    cases = {"exact": Case(WIDE), "approximate": Case(WIDE, "approximate: true"), "extremes": EXTREMES}
    mistakes = {"bottom": Case([(2, 3), (2, 3)])}

    def reference(self, layer, x):
        if layer.param.approximate:
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2


class TestHardSigmoid(InPlace):
    type, field = "HardSigmoid", "hard_sigmoid_param"
    cases = {"default": Case(WIDE), "keras": Case(WIDE, "alpha: 0.2 beta: 0.4"), "extremes": EXTREMES}
    mistakes = {"bottom": Case([(2, 3), (2, 3)])}

    def reference(self, layer, x):
        return np.clip(layer.param.alpha * x + layer.param.beta, 0, 1)


class TestHardSwish(InPlace):
    type = "HardSwish"
    cases = {"default": Case(WIDE), "extremes": EXTREMES}
    mistakes = {"bottom": Case([(2, 3), (2, 3)])}

    def reference(self, layer, x):
        return x * np.clip(x + 3, 0, 6) / 6


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


class TestLayerNorm(InPlace):
    type, field = "LayerNorm", "layer_norm_param"
    cases = {
        "channels": Case((2, 5, 3, 4)),
        "last": Case((2, 3, 7), "axis: -1 eps: 0.1"),
        "item": Case((2, 3, 2, 4), "num_axes: -1"),
        "bare": Case((2, 6), "affine: false"),
    }
    mistakes = {"must not be 0": Case((2, 3), "num_axes: 0"), "out of range": Case((2, 3), "num_axes: 2")}

    def reference(self, layer, x, scale=1, bias=0):
        first = layer.param.axis % x.ndim
        axes = tuple(range(first, x.ndim if layer.param.num_axes < 0 else first + layer.param.num_axes))
        later = (..., *[None] * (x.ndim - axes[-1] - 1))
        return standardized(x, axes, layer.param.eps) * np.asarray(scale)[later] + np.asarray(bias)[later]


class TestGroupNorm(InPlace):
    type, field = "GroupNorm", "group_norm_param"
    cases = {
        "groups": Case((2, 6, 3, 4), "group: 2"),
        "instance": Case((2, 3, 7), "group: 3 eps: 0.1"),
        "bare": Case((2, 8), "group: 1 affine: false"),
    }
    mistakes = {"group 32 must divide": Case((2, 6, 3)), "group 0 must divide": Case((2, 6, 3), "group: 0")}

    def reference(self, layer, x, scale=1, bias=0):
        grouped = x.reshape(len(x), layer.param.group, math.prod(x.shape[1:]) // layer.param.group)
        y = standardized(grouped, 2, layer.param.eps).reshape(x.shape)
        later = (..., *[None] * (x.ndim - 2))
        return y * np.asarray(scale)[later] + np.asarray(bias)[later]


class TestPad(Differentiable):
    type, field = "Pad", "pad_param"
    cases = {
        mode.lower(): Case((2, 3, 4, 5), f"before: [1, 0, 3] after: [0, 2, 4] mode: {mode}")
        for mode in ("CONSTANT", "REFLECT", "EDGE", "WRAP")
    } | {"value": Case((2, 3), "before: 2 after: 1 value: -1.5")}
    mistakes = {
        "equally often": Case((2, 3), "before: 1"),
        "too short": Case((2, 3), "before: 3 after: 0 mode: REFLECT"),
    }

    def reference(self, layer, x):
        param = layer.param
        margins = [(0, 0)] * (x.ndim - len(param.before)) + list(zip(param.before, param.after, strict=True))
        if param.mode == param.CONSTANT:
            return np.pad(x, margins, constant_values=param.value)
        return np.pad(x, margins, param.Mode.Name(param.mode).lower())
