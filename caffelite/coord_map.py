"""pycaffe's `coord_map`: how positions in one NetSpec top relate to those in another, for cropping in FCNs.

A map is (axis, scale, shift): position x becomes scale * x + shift on the axes after `axis` (None for any).
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from caffelite.errors import DefinitionError
from caffelite.layers.base import Layer, layer_class
from caffelite.layers.op_layer import Elementwise
from caffelite.layers.vision.convolution import Convolution
from caffelite.net_spec import Function, Top
from caffelite.proto.caffe_pb2 import LayerParameter

Map = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [
    "BatchNorm", "Bias", "BN", "Dropout", "Eltwise", "LRN", "MVN", "Normalize", "PReLU", "Scale", "Split",
]  # fmt: skip
"""The types that keep positions, besides every Elementwise layer."""
_IDENTITY: Map = None, 1, 0


class UndefinedMapException(DefinitionError):
    """A layer does not keep positions."""


class AxisMismatchException(DefinitionError):
    """Two maps are about different axes."""


class CropError(DefinitionError, AssertionError):
    """No crop aligns two tops. pycaffe's scripts expect an AssertionError."""


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The channel axis, the stride, the dilated kernel size and the padding of a layer with a window."""
    settings = fn.params.get("convolution_param", fn.params.get("pooling_param", fn.params))

    def sizes(name: str, default: int) -> Any:
        sides = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
        if settings.keys() & sides:
            return np.array([settings.get(side, default) for side in sides])
        return np.atleast_1d(settings.get(name, default))

    if not (kernel := sizes("kernel_size", 0)).all():
        raise UndefinedMapException(f"a {fn.type_name} layer without a kernel size has no coordinate map")
    return settings.get("axis", 1), sizes("stride", 1), (kernel - 1) * sizes("dilation", 1) + 1, sizes("pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    param = fn.configure(LayerParameter()).crop_param
    return param.axis, np.array(param.offset or [0], int)


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    kind = layer_class(fn.type_name) or Layer
    if fn.type_name in PASS_THROUGH_LAYERS or issubclass(kind, Elementwise):
        return _IDENTITY
    if fn.type_name == "Crop":
        first, offset = crop_params(fn)
        return first - 1, 1, -offset
    if fn.type_name not in ("Im2col", "Pooling") and not issubclass(kind, Convolution):
        raise UndefinedMapException(f"a {fn.type_name} layer has no coordinate map")
    axis, stride, kernel, pad = conv_params(fn)
    spread = axis, stride, (kernel - 1) / 2 - pad
    return spread if fn.type_name == "Deconvolution" else inverse(spread)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map x -> base_map(next_map(x))."""
    (axis, scale, shift), (next_axis, next_scale, next_shift) = base_map, next_map
    if len({axis, next_axis} - {None}) > 1:
        raise AxisMismatchException(f"cannot compose maps of axes {axis} and {next_axis}")
    return next_axis if axis is None else axis, scale * next_scale, scale * next_shift + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map between two tops, by way of a top that both are computed from."""
    sources = dict(_ancestors(top_from))
    for ancestor, onward in _ancestors(top_to):
        if ancestor in sources:
            return compose(onward, inverse(sources[ancestor]))
    raise DefinitionError("Could not compute map between tops; are they connected by spatial layers?")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` to the size and position of `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    if not np.allclose(scale, 1):
        raise CropError(f"scale mismatch on crop (a = {scale})")
    if (offset.round(6) < 0).any():
        raise CropError(f"cannot crop negative offset (b = {shift})")
    if not np.allclose(offset, offset.round()):
        raise CropError(f"cannot crop noninteger offset (b = {shift})")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offset.round().astype(int).tolist()}
    return Function("Crop", (top_from, top_to), {"crop_param": settings}).tops[0]


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """`top` and the tops that it is computed from, nearest first, each with its map to `top`."""
    queue, seen = [(top, _IDENTITY)], {top}
    for current, onward in queue:
        yield current, onward
        fn = current.fn
        with suppress(UndefinedMapException):
            for bottom in fn.inputs[:1] if fn.type_name == "Crop" else fn.inputs:  # a Crop's second gives only a shape
                if bottom not in seen:
                    queue.append((bottom, compose(onward, coord_map(fn))))
                    seen.add(bottom)
