"""Rules for functions of each element."""

import numpy as np

from caffelite.formats.plain.builder import Builder
from caffelite.formats.plain.forms import affine, product, weighted_sum
from caffelite.formats.plain.rules import rule
from caffelite.layers import Layer
from caffelite.layers.activations.smooth import TAIL_SCALE, TAIL_SERIES, TANH_CUBIC, TANH_SLOPE

_UNBOUNDED = float(np.finfo(np.float32).max)


def _at_most(net: Builder, x: str, bound: float) -> str:
    """x less its excess, which leaves values below the bound as they are."""
    return weighted_sum(net, [x, net.add("ReLU", affine(net, x, shift=-bound))], [1, -1])


@rule("ReLU6")
def relu6(net: Builder, layer: Layer, x: str) -> str:
    slope = layer.param.negative_slope
    return _at_most(net, net.add("ReLU", x, negative_slope=slope) if slope else net.add("ReLU", x), 6)


@rule("Clip")
def clip(net: Builder, layer: Layer, x: str) -> str:
    low, high = layer.param.min, layer.param.max
    if low == 0:
        x = net.add("ReLU", x)
    elif low > -_UNBOUNDED:
        x = weighted_sum(net, [x, net.add("ReLU", affine(net, x, -1, low))])
    return _at_most(net, x, high) if high < _UNBOUNDED else x


@rule("HardSigmoid")
def hard_sigmoid(net: Builder, layer: Layer, x: str) -> str:
    return _ramp(net, x, layer.param.alpha, layer.param.beta)


@rule("HardSwish")
def hard_swish(net: Builder, layer: Layer, x: str) -> str:
    return product(net, x, _ramp(net, x, 1 / 6, 0.5))


def _ramp(net: Builder, x: str, slope: float, shift: float) -> str:
    """slope * x + shift, held between 0 and 1, as 1 - ReLU(1 - ReLU(...)). No layer has two bottoms."""
    for scale, offset in (slope, shift), (-1, 1):
        x = net.add("ReLU", affine(net, x, scale, offset))
    return affine(net, x, -1, 1)


@rule("GELU")
def gelu(net: Builder, layer: Layer, x: str) -> str:
    """The layer's own formulas."""
    if layer.param.approximate:
        cubic = weighted_sum(net, [x, net.add("Power", x, power=3)], [TANH_SLOPE, TANH_SLOPE * TANH_CUBIC])
        return product(net, x, net.add("Sigmoid", cubic))
    distance = net.add("AbsVal", x)
    terms = [net.add("Power", distance, power=-n - 1, scale=TAIL_SCALE, shift=1) for n in range(len(TAIL_SERIES))]
    bell = net.add("Exp", net.add("Power", x, power=2), scale=-0.5)
    tail = net.add("Eltwise", distance, weighted_sum(net, terms, TAIL_SERIES), bell, operation="PROD")
    return weighted_sum(net, [net.add("ReLU", x), tail], [1, -1])


@rule("Swish")
def swish(net: Builder, layer: Layer, x: str) -> str:
    return product(net, x, net.add("Sigmoid", affine(net, x, layer.param.beta)))


@rule("Mish")
def mish(net: Builder, layer: Layer, x: str) -> str:
    return product(net, x, net.add("TanH", net.add("BNLL", x)))


@rule("Dropout")
def dropout(net: Builder, layer: Layer, x: str) -> str | None:
    is_scaling = not layer.param.scale_train and not layer.param.sample_weights_test
    return affine(net, x, 1 - layer.param.dropout_ratio) if is_scaling else None


@rule("GradientScaler", "GradientSilent")
def unchanged(net: Builder, layer: Layer, x: str, *switch: str) -> str:
    return x
