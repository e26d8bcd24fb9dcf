"""Convolutions and matrix products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffelite.formats.onnx_import.builder import Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node, UnsupportedError, Value
from caffelite.formats.onnx_import.rules.arithmetic import add
from caffelite.formats.onnx_import.rules.shaping import cut, pad
from caffelite.formats.onnx_import.windows import Windows, per_axis


def _weighted(net: Builder, node: Node, kind: str, x: Bottom, weights: Any, bias: Any, **settings: Any) -> str:
    """The filler is for whoever renames the layer, to train it anew."""
    block = "inner_product_param" if kind == "InnerProduct" else "convolution_param"
    settings |= {"bias_term": unless(bias is not None, True), "weight_filler": {"type": "xavier"}}
    blobs = [weights] if bias is None else [weights, bias]
    return net.add(kind, x, blobs=blobs, param=_shared(net, node)[: len(blobs)], **{block: settings})


def _shared(net: Builder, node: Node) -> list[dict[str, str]]:
    """A module that is called several times keeps one set of weights, so that training does not part them."""
    calls = net.readers[node.inputs[1]]
    is_same = all((c.op, c.inputs[1:], c.attributes) == (node.op, node.inputs[1:], node.attributes) for c in calls)
    stem = calls[0].y.name
    return [{"name": f"{stem}.{role}"} for role in ("weight", "bias")] if len(calls) > 1 and is_same else []


def _geometry(windows: Windows, pads: Sequence[int]) -> dict[str, Any]:
    return {
        "kernel_size": per_axis(windows.kernel),
        "stride": per_axis(windows.strides, 1),
        "pad": per_axis(pads, 0),
        "dilation": per_axis(windows.dilations, 1),
    }


@rule("Conv")
def convolution(net: Builder, node: Node) -> Bottom:
    weights, windows = node.inputs[1].constant(), Windows.of(node)
    x: Bottom = node.x
    pads = windows.before
    if windows.counts(pads, pads) != node.y.shape[2:]:
        pads = tuple(map(min, windows.before, windows.after))
        before, after = ([0, 0, *np.subtract(ends, pads).tolist()] for ends in (windows.before, windows.after))
        x = pad(net, x, before, after)
    settings = {"num_output": len(weights), "group": unless(node.get("group", 1), 1), **_geometry(windows, pads)}
    return _weighted(net, node, "Convolution", x, weights, node.optional(2), **settings)


@rule("ConvTranspose")
def transposed_convolution(net: Builder, node: Node) -> Bottom:
    """Caffe's pad trims both ends alike. Where the far end needs more or less, a Slice or `output_pad` follows."""
    windows, wanted = Windows.of(node), node.y.shape[2:]
    surplus = np.subtract(windows.spans(node.x.shape[2:]), wanted)
    pads = np.array(windows.before)
    if "output_shape" in node.attributes or node.get("auto_pad", "").startswith("SAME"):
        total = np.maximum(surplus + node.get("output_padding", 0), 0)
        pads = total // 2 if node.get("auto_pad") == "SAME_UPPER" else total - total // 2
    missing = 2 * pads - surplus
    settings = {"num_output": node.y.shape[1], "group": unless(node.get("group", 1), 1)}
    settings |= _geometry(windows, pads.tolist()) | {"output_pad": per_axis(np.maximum(missing, 0).tolist(), 0)}
    y: Bottom = _weighted(net, node, "Deconvolution", node.x, node.inputs[1].constant(), node.optional(2), **settings)
    for axis, (size, lack) in enumerate(zip(wanted, missing.tolist(), strict=True), 2):
        y = cut(net, y, axis, size - min(lack, 0), 0, size)
    return y


@rule("Gemm", "MatMul")
def product(net: Builder, node: Node) -> Bottom:
    """A MatMul that has taken in the Add after it is a Gemm, of any rank."""
    if not node.inputs[1].is_constant or node.inputs[1].rank != 2:
        raise UnsupportedError("its second input must be a constant matrix, as in a linear layer")
    x = net.permute(node.x, [1, 0]) if node.get("transA") else node.x
    weights = node.inputs[1].constant()
    weights = (weights if node.get("transB") else weights.T) * node.get("alpha", 1)
    settings = {"num_output": len(weights), "axis": unless(node.y.rank - 1, 1)}
    if (term := node.optional(2)) is not None:
        term = term * node.get("beta", 1)
    if term is None or term.shape[-1:] == (term.size,) == (len(weights),):
        return _weighted(net, node, "InnerProduct", x, weights, None if term is None else term.ravel(), **settings)
    return add(net, _weighted(net, node, "InnerProduct", x, weights, None, **settings), node.y.shape, Value.of(term))
