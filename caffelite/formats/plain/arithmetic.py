"""Rules for sums, products and norms."""

from math import prod

import numpy as np

from caffelite.engine import Shape
from caffelite.formats.plain import forms
from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.rules import definition_of, rule, weights_of
from caffelite.layers import Layer
from caffelite.layers.normalization.unit_length import FACE_EPS
from caffelite.proto.caffe_pb2 import BNParameter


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


@rule("BatchNorm")
def batch_norm(net: Builder, layer: Layer, x: str) -> str | None:
    if len(layer.blobs) == 3:
        return None
    param, (mean, variance, total, scale, shift) = layer.param, weights_of(layer)
    stored = param.scale_bias or param.use_global_stats or not param.HasField("use_global_stats")
    statistics = mean, variance, total if total.any() else np.ones(1)
    return _scaled(
        net, net.add("BatchNorm", x, weights=statistics, use_global_stats=stored, eps=param.eps), scale, shift
    )


@rule("BN")
def bn(net: Builder, layer: Layer, x: str) -> str:
    scale, shift, *statistics = (array.ravel() for array in weights_of(layer))
    if statistics:
        x = net.add("BatchNorm", x, weights=[*statistics, np.ones(1)], use_global_stats=True, eps=layer.param.eps)
    elif layer.param.bn_mode == BNParameter.LEARN:
        unused = np.zeros_like(scale), np.zeros_like(scale), np.zeros(1)
        x = net.add("BatchNorm", x, weights=unused, use_global_stats=False, eps=1e-9)
    return _scaled(net, x, scale, shift)


def _scaled(net: Builder, x: str, scale: forms.Weights, shift: forms.Weights) -> str:
    if len(net.shapes[x]) < 2:
        raise NoRewrite("a bottom without channels")
    return net.add("Scale", x, weights=[scale, shift], bias_term=True)


@rule("Normalize")
def normalize(net: Builder, layer: Layer, x: str) -> list[str]:
    if layer.blobs:
        squares = _total(net, net.add("Power", x, power=2), layer.param.across_spatial)
        y = forms.product(net, x, net.add("Power", squares, power=-0.5, shift=layer.param.eps))
        return [net.add("Scale", y, weights=[np.broadcast_to(layer.blobs[0].peek(), net.shapes[x][1])])]
    param = layer.layer_param.normalize_param
    x = forms.reshaped(net, x, net.wanted[0])
    order = 1 if param.normalize_type == "L1" else 2
    total = _total(net, net.add("AbsVal", x) if order == 1 else net.add("Power", x, power=2), param.across_spatial)
    y = forms.product(net, x, net.add("Power", total, power=-1 / order, shift=FACE_EPS))
    if len(net.wanted) == 1:
        return [y]
    return [y, forms.reshaped(net, net.add("Power", total, power=1 / order, shift=FACE_EPS), net.wanted[1])]


@rule("ChannelNorm")
def channel_norm(net: Builder, layer: Layer, x: str) -> str:
    return net.add("Power", _total(net, net.add("Power", x, power=2), across_spatial=False), power=0.5)


def _total(net: Builder, x: str, across_spatial: bool) -> str:
    """The sum over each item, or over each pixel's channels."""
    _, channels, *space = net.shapes[x]
    if across_spatial or (prod(space) == 1 and len(space) != 2):
        return net.add("Reduction", x, axis=1)
    return forms.mixed(net, x, 1, np.ones((1, channels)))
