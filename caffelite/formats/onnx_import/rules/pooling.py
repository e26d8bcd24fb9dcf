"""Pooling, in the spelling closest to BVLC's that has the same windows."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from caffelite.engine import Shape
from caffelite.formats.onnx_import.builder import FROZEN, Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node, UnsupportedError
from caffelite.formats.onnx_import.rules.reductions import reduce_axes
from caffelite.formats.onnx_import.rules.shaping import pad
from caffelite.formats.onnx_import.windows import Windows, per_axis

_LOWEST = float(np.finfo(np.float32).min)


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(net: Builder, node: Node) -> Bottom:
    method = "MAX" if node.op == "GlobalMaxPool" else "AVE"
    return net.add("Pooling", node.x, pooling_param={"pool": method, "global_pooling": True})


@rule("MaxPool", "AveragePool")
def pool(net: Builder, node: Node) -> Bottom:
    windows, counts, is_max = Windows.of(node), node.y.shape[2:], node.op == "MaxPool"
    if max(windows.dilations) > 1:
        if not is_max:
            raise UnsupportedError("Pooling has no dilation")
        return _dilated_max(net, node, windows)
    if node.x.shape == node.y.shape and max(windows.kernel + windows.strides) == 1:
        return node.x
    if any(head >= size for head, size in zip(windows.before, windows.kernel, strict=True)):
        raise UnsupportedError("a window lies wholly in the padding")
    settings: dict[str, Any] = {"pool": "MAX" if is_max else "AVE"}
    settings |= _lengths("kernel", windows.kernel) | _lengths("stride", windows.strides, 1)
    x: Bottom = node.x
    before = after = windows.before
    if _counts_rounded_up(windows) == counts:
        settings |= _lengths("pad", before, 0)
    elif windows.counts(before, before) == counts:
        settings |= _lengths("pad", before, 0) | {"round_mode": "FLOOR"}
    else:
        after = _overhang(windows, counts)
        settings["round_mode"] = "FLOOR"
        if len(counts) == 2:
            settings |= dict(zip(("pad_t", "pad_l", "pad_b", "pad_r"), before + after, strict=True))
        else:
            x = pad(net, x, [0, 0, *before], [0, 0, *after], value=_LOWEST if is_max else 0)
    y = net.add("Pooling", x, pooling_param=settings)
    if is_max:
        return y
    counted = (windows.before, windows.after) if node.get("count_include_pad") else ((0,) * len(counts),) * 2
    correction = _divisors(windows, counts, before, after) / _divisors(windows, counts, *counted)
    if (correction == 1).all():
        return y
    return net.add("Scale", y, blobs=[correction], param=[FROZEN], scale_param={"axis": 2, "num_axes": -1})


def _dilated_max(net: Builder, node: Node, windows: Windows) -> Bottom:
    """The largest of each window's taps, which Im2col lays side by side."""
    (batch, channels, *counts), taps = node.y.shape, prod(windows.kernel)
    x = pad(net, node.x, [0, 0, *windows.before], [0, 0, *_overhang(windows, counts)], value=_LOWEST)
    settings = {"kernel_size": windows.kernel, "stride": windows.strides, "dilation": windows.dilations}
    y = net.add("Im2col", x, convolution_param={name: per_axis(sizes) for name, sizes in settings.items()})
    columns = net.reshape(y, (batch, channels * taps, *counts), shape := (batch, channels, taps, *counts))
    return reduce_axes(net, "ReduceMax", columns, shape, [2], node.y.shape)


def _overhang(windows: Windows, counts: Sequence[int]) -> Shape:
    """How far the last window reaches beyond the image."""
    axes = zip(windows.spans(counts), windows.before, windows.image, strict=True)
    return tuple(max(span - head - size, 0) for span, head, size in axes)


def _counts_rounded_up(windows: Windows) -> Shape:
    """As in BVLC Caffe, which with any pad drops a last window that starts after the image."""
    counts = windows.counts(windows.before, windows.before, round_up=True)
    if not any(windows.before):
        return counts
    axes = zip(counts, windows.strides, windows.image, windows.before, strict=True)
    return tuple(count - ((count - 1) * stride >= size + head) for count, stride, size, head in axes)


def _divisors(windows: Windows, counts: Shape, before: Shape, after: Shape) -> Any:
    """How many cells of each window are in the image or in these margins around it."""
    lengths = []
    for axis, count in enumerate(counts):
        starts = np.arange(count) * windows.strides[axis] - windows.before[axis]
        ends = np.minimum(starts + windows.kernel[axis], windows.image[axis] + after[axis])
        lengths.append(np.maximum(ends - np.maximum(starts, -before[axis]), 1))
    return reduce(np.multiply.outer, lengths)


def _lengths(name: str, lengths: Shape, default: int | None = None) -> dict[str, Any]:
    if len(set(lengths)) == 1:
        return {"kernel_size" if name == "kernel" else name: unless(lengths[0], default)}
    if len(lengths) == 2:
        return {f"{name}_h": lengths[0], f"{name}_w": lengths[1]}
    return {f"{name}_shape": {"dim": lengths}}
