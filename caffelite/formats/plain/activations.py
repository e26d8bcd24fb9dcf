"""Rules for functions of each element."""

import numpy as np

from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.forms import affine, weighted_sum
from caffelite.formats.plain.rules import rule
from caffelite.layers import Layer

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


@rule("Swish")
def swish(net: Builder, layer: Layer, x: str) -> str:
    return net.add("Eltwise", x, net.add("Sigmoid", affine(net, x, layer.param.beta)), operation="PROD")


@rule("Mish")
def mish(net: Builder, layer: Layer, x: str) -> str:
    return net.add("Eltwise", x, net.add("TanH", net.add("BNLL", x)), operation="PROD")


@rule("Dropout")
def dropout(net: Builder, layer: Layer, x: str) -> str | None:
    if layer.param.sample_weights_test:
        raise NoRewrite("sample_weights_test")
    if not layer.param.scale_train:
        return affine(net, x, 1 - layer.param.dropout_ratio)
    return None


@rule("GradientScaler", "GradientSilent")
def unchanged(net: Builder, layer: Layer, x: str, *switch: str) -> str:
    return x
