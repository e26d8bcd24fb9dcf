"""Resizing: by Upsample or Interp where they sample the same places, and otherwise by constant matrices."""

from typing import Any

import numpy as np
import onnx

from caffelite.formats.onnx_import.builder import FROZEN, Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node, UnsupportedError, evaluate

_METHODS = {
    ("nearest", "asymmetric"): "NEAREST",
    ("linear", "align_corners"): "ALIGN_CORNERS",
    ("linear", "half_pixel"): "HALF_PIXEL",
    ("linear", "half_pixel_symmetric"): "HALF_PIXEL",
    ("linear", "pytorch_half_pixel"): "HALF_PIXEL",
}


@rule("Resize")
def resize(net: Builder, node: Node) -> Bottom:
    old, new = node.x.shape, node.y.shape
    mode, places = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    rounding = node.get("nearest_mode", "round_prefer_floor")
    if places == "tf_crop_and_resize" or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedError("it crops, or keeps the aspect ratio")
    uneven = _uneven_scales(node)
    if old == new and not uneven:
        return node.x
    if len(old) == 4 and old[:2] == new[:2] and not uneven and not node.get("antialias"):
        factor = new[2] // old[2]
        is_whole = new[2:] == (old[2] * factor, old[3] * factor)
        repeats = (rounding == "floor" and places == "asymmetric") or ("round" in rounding and "half_pixel" in places)
        if is_whole and (old[2:] == (1, 1) or (mode == "nearest" and repeats)) and mode != "cubic":
            return net.add("Upsample", node.x, upsample_param={"scale": factor})
        is_usual = rounding == "floor" if mode == "nearest" else places != "pytorch_half_pixel" or min(new[2:]) > 1
        if (mode, places) in _METHODS and is_usual:
            is_scaled = is_whole and node.scales() is not None
            size = {"scale_h": factor, "scale_w": factor} if is_scaled else {"height": new[2], "width": new[3]}
            method = unless(_METHODS[mode, places], "ALIGN_CORNERS")
            return net.add("Interp", node.x, interp_param=size | {"method": method})
    x: Bottom = node.x
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after or axis in uneven:
            matrix = _matrix(node, before, after, uneven.get(axis), net.graph.opset)
            x = _along(net, x, len(old), axis, matrix)
    return x


def _uneven_scales(node: Node) -> dict[int, float]:
    """The scales that are not the ratio of their axis's sizes, since the new size was rounded down."""
    if (scales := node.scales()) is None:
        return {}
    is_uneven = scales * np.array(node.x.shape, np.float32) != node.y.shape
    return {axis: float(scale) for axis, scale in enumerate(scales) if is_uneven[axis]}


def _matrix(node: Node, old: int, new: int, scale: float | None, opset: int) -> Any:
    """Resizing is linear, so what it makes of the identity matrix is its own matrix."""
    arrays: dict[str, Any] = {"x": np.eye(old, dtype=np.float32)}
    arrays["target"] = np.array([new, old], np.int64) if scale is None else np.array([scale, 1], np.float32)
    inputs = ["x", "", "", "target"] if scale is None else ["x", "", "target"]
    settings = {name: value for name, value in node.attributes.items() if name != "axes"}
    return evaluate(onnx.helper.make_node("Resize", inputs, ["y"], **settings), arrays, opset)[0]


def _along(net: Builder, x: Bottom, rank: int, axis: int, matrix: Any) -> Bottom:
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    settings = {"num_output": len(matrix), "bias_term": False, "axis": rank - 1}
    y = net.add("InnerProduct", net.permute(x, swap), blobs=[matrix], param=[FROZEN], inner_product_param=settings)
    return net.permute(y, swap)
