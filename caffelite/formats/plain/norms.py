"""Rules for normalisation."""

from math import prod

import numpy as np

from caffelite.engine import canonical_axis
from caffelite.formats.plain import forms
from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.rules import rule, weights_of
from caffelite.layers import Layer
from caffelite.layers.arithmetic.scale import operand_shape
from caffelite.layers.normalization.unit_length import FACE_EPS
from caffelite.proto.caffe_pb2 import BNParameter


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


@rule("GroupNorm")
def group_norm(net: Builder, layer: Layer, x: str) -> str:
    shape, groups = net.shapes[x], layer.param.group
    rows = forms.reshaped(net, x, (shape[0], groups, prod(shape[1:]) // groups))
    y = forms.reshaped(net, _standardized_rows(net, rows, 2, layer.param.eps), shape)
    return _scaled(net, y, *weights_of(layer)) if layer.blobs else y


@rule("LayerNorm")
def layer_norm(net: Builder, layer: Layer, x: str) -> str:
    shape, eps = net.shapes[x], layer.param.eps
    first = canonical_axis(layer.param.axis, shape)
    sizes = operand_shape(shape, first, layer.param.num_axes)
    rest = shape[first + len(sizes) :]
    if prod(rest) == 1:
        y = _standardized_rows(net, x, first, eps)
    else:
        image = forms.reshaped(net, x, (prod(shape[:first]), prod(sizes), *rest))
        y = forms.reshaped(net, _standardized_pixels(net, image, eps), shape)
    if not layer.blobs:
        return y
    return net.add("Scale", y, weights=weights_of(layer), axis=first, num_axes=len(sizes), bias_term=True)


def _standardized_rows(net: Builder, x: str, axis: int, eps: float) -> str:
    """Over all axes from this one on. MVN will not do: it adds eps to the deviation, and not to the variance."""
    x = net.add("Bias", x, net.add("Reduction", x, operation="MEAN", axis=axis, coeff=-1), axis=0)
    variance = net.add("Reduction", x, operation="SUMSQ", axis=axis, coeff=1 / prod(net.shapes[x][axis:]))
    return net.add("Scale", x, net.add("Power", variance, power=-0.5, shift=eps), axis=0)


def _standardized_pixels(net: Builder, x: str, eps: float) -> str:
    """Over the channels."""
    channels = net.shapes[x][1]
    average = np.full((1, channels), 1 / channels)
    means = net.add("Tile", forms.mixed(net, x, 1, average), tiles=channels)
    x = forms.weighted_sum(net, [x, means], [1, -1])
    variance = forms.mixed(net, net.add("Power", x, power=2), 1, average)
    return forms.product(net, x, net.add("Power", variance, power=-0.5, shift=eps))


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
