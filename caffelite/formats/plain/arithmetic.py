"""Rules for sums and products."""

import numpy as np

from caffelite.engine import Shape
from caffelite.formats.plain import forms
from caffelite.formats.plain.builder import Builder
from caffelite.formats.plain.rules import definition_of, rule, weights_of
from caffelite.layers import Layer
from caffelite.layers.normalization.unit_length import FACE_EPS


@rule("Eltwise")
def eltwise(net: Builder, layer: Layer, *xs: str) -> str | None:
    return forms.affine(net, xs[0], layer.param.coeff[0]) if len(xs) == 1 else None


@rule("Axpy")
def axpy(net: Builder, layer: Layer, a: str, x: str, y: str) -> str:
    return forms.weighted_sum(net, [forms.product(net, x, forms.reshaped(net, a, net.shapes[x][:2])), y])


@rule("ScaleChannels")
def scale_channels(net: Builder, layer: Layer, x: str, gate: str) -> str:
    return forms.product(net, x, gate)


@rule("ChannelScale")
def channel_scale(net: Builder, layer: Layer, x: str, factors: str) -> str:
    batch, _, *space = net.shapes[x]
    return forms.product(net, x, forms.reshaped(net, factors, (batch, 1, *space)))


@rule("Shortcut")
def shortcut(net: Builder, layer: Layer, *xs: str) -> str:
    return forms.weighted_sum(net, [_fitted(net, x, net.wanted[0]) for x in xs], layer.param.coeff)


def _fitted(net: Builder, x: str, shape: Shape) -> str:
    """As Shortcut brings a bottom to the first one's shape."""
    if len(shape) > 2:
        sizes = list(zip(net.shapes[x][2:], shape[2:], strict=True))
        x = forms.subsampled(net, x, [max(old // new, 1) for old, new in sizes])
        if max(steps := [max(new // old, 1) for old, new in sizes]) > 1:
            x = forms.filtered(net, x, np.ones([1] * len(steps)), transposed=True, stride=steps)
        missing = [new - old for old, new in zip(net.shapes[x][2:], shape[2:], strict=True)]
        x = forms.zero_padded(net, x, [0] * len(missing), missing)
    if (channels := net.shapes[x][1]) < shape[1]:
        return forms.mixed(net, x, 1, forms.identity(shape[1])[:, :channels])
    return forms.cropped(net, x, [0] * len(shape), shape)


@rule("InnerProduct")
def inner_product(net: Builder, layer: Layer, x: str) -> list[str] | None:
    if not layer.param.normalize:
        return None
    definition, (weights, *bias) = definition_of(layer), weights_of(layer)
    definition.inner_product_param.ClearField("normalize")
    squares = np.square(weights).sum(0 if layer.param.transpose else 1, keepdims=True)
    return net.append(definition, [x], net.wanted, [weights / np.sqrt(squares + FACE_EPS), *bias])
