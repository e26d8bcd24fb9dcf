"""Normalisation."""

from math import prod
from typing import Any

import numpy as np

from caffelite.formats.onnx_import.builder import Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node, UnsupportedError


def _eps(node: Node) -> Any:
    return unless(np.float32(node.get("epsilon", 1e-5)), np.float32(1e-5))


def _affine(scale: Any, bias: Any) -> list[Any]:
    """No blobs for a scale of 1 that has no bias."""
    if bias is None and np.all(scale == 1):
        return []
    return [scale, np.zeros_like(scale) if bias is None else np.broadcast_to(bias, scale.shape)]


@rule("BatchNormalization")
def batch_norm(net: Builder, node: Node) -> Bottom:
    if node.get("training_mode"):
        raise UnsupportedError("it is in training mode: call eval() before exporting")
    scale, bias, mean, variance = (value.constant() for value in node.inputs[1:])
    settings = {"eps": _eps(node), "moving_average_fraction": unless(node.get("momentum", 0.9), 0.999)}
    y = net.add("BatchNorm", node.x, blobs=[mean, variance, [1]], batch_norm_param=settings)
    return net.add_in_place("Scale", y, blobs=[scale, bias], scale_param={"bias_term": True})


@rule("InstanceNormalization", "GroupNormalization")
def group_norm(net: Builder, node: Node) -> Bottom:
    """Before opset 21, a group's channels share their scale and bias."""
    channels = node.x.shape[1]
    blobs = [np.repeat(value.constant(), channels // prod(value.shape)) for value in node.inputs[1:]]
    settings = {"group": node.get("num_groups", channels), "eps": _eps(node), "affine": unless(bool(blobs), True)}
    return net.add("GroupNorm", node.x, blobs=blobs, group_norm_param=settings)


@rule("LayerNormalization")
def layer_norm(net: Builder, node: Node) -> Bottom:
    """`num_axes` is no attribute of ONNX's: it comes from a pattern."""
    axis = node.axis(-1)
    shape = node.x.shape[axis:][: node.get("num_axes")]
    try:
        blobs = _affine(np.broadcast_to(node.optional(1, 1.0), shape), node.optional(2))
    except ValueError:
        raise UnsupportedError("its scale and bias must have only the axes that it normalises") from None
    settings = {"axis": unless(axis, 1), "num_axes": unless(len(shape), 1), "eps": _eps(node)}
    return net.add("LayerNorm", node.x, blobs=blobs, layer_norm_param=settings | {"affine": unless(bool(blobs), True)})


@rule("LRN")
def local_response_norm(net: Builder, node: Node) -> Bottom:
    if node.get("size") % 2 == 0:
        raise UnsupportedError("its size must be odd")
    settings = {"local_size": node.get("size"), "alpha": node.get("alpha", 1e-4), "beta": node.get("beta", 0.75)}
    return net.add("LRN", node.x, lrn_param=settings | {"k": unless(node.get("bias", 1), 1)})


@rule("Softmax")
def softmax(net: Builder, node: Node) -> Bottom:
    return net.add("Softmax", node.x, softmax_param={"axis": unless(node.axis(-1), 1)})
