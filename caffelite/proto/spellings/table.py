"""The spellings that a layer gives away by itself: a type that is another name for one of ours, or such a field."""

from collections.abc import Callable
from typing import Any

from caffelite.errors import DefinitionError, blaming, warn
from caffelite.proto.caffe_pb2 import InterpParameter, LayerParameter, NetParameter, ReorgParameter

Rewrite = Callable[[LayerParameter], None]

users_types: set[str] = set()
"""The types that a user has registered a class for. They mean that class, and keep their blocks."""

_FIXED_POINT_BLOCKS = "quantization_param", "fixed_param"
_FIXED_POINT_TYPES = "FixedNeuron", "ConvolutionFixed", "InnerProductFixed"
_FORKS_NUMBERS = 5000
"""Where the numbers of the fields that BVLC Caffe lacks begin."""
_WINDOW = {"kernel_size": "kernel_shape", "stride": "stride_shape", "pad": "pad_shape"}
_C3D_WINDOW = {"kernel_size": "kernel_depth", "stride": "temporal_stride", "pad": "temporal_pad"}


def rewrite_layer(layer: LayerParameter) -> None:
    if layer.type in users_types and layer.type in TYPES:
        return
    with blaming(f"layer '{layer.name}'"):
        if layer.type in TYPES:
            layer.type, rewrite = TYPES[layer.type]
            if rewrite:
                rewrite(layer)
        for field, _ in layer.ListFields():
            if field.name in BLOCKS:
                BLOCKS[field.name](layer)


def warn_of_fixed_point(net: NetParameter) -> None:
    """Say, once for a net, that its vendor's 8-bit arithmetic gives way to the float net that it approximates."""
    marks = {"quantize"} if net.quantize else set()
    net.ClearField("quantize")
    for layer in net.layer:
        if layer.type not in users_types:
            marks.update(filter(layer.HasField, _FIXED_POINT_BLOCKS))  # type: ignore[arg-type]
            if layer.type in _FIXED_POINT_TYPES:
                marks.add(layer.type)
    if marks:
        warn(
            f"The net asks for a fork's 8-bit arithmetic ({', '.join(sorted(marks))}), but runs in float, so results "
            "will differ slightly from that fork's. `caffelite quantize` prepares a net for int8."
        )


def _take(message: Any, field: str) -> Any:
    """The value of a field, which is then cleared."""
    value = getattr(message, field)
    message.ClearField(field)
    return value


def _give(message: Any, field: str, value: Any, other_name: str) -> None:
    """Set a field that the definition gave under another name. A list fills a repeated field."""
    if any(given.name == field for given, _ in message.ListFields()):
        raise DefinitionError(f"it has both `{field}` and its other name `{other_name}`.")
    try:
        message.MergeFrom(type(message)(**{field: value}))
    except ValueError:
        raise DefinitionError(f"{other_name} is out of range: {value}.") from None


def _convolution_3d(layer: LayerParameter) -> None:
    layer.convolution3d_param.ClearField("filter_group")
    _move_fields(_take(layer, "convolution3d_param"), layer.convolution_param)
    _require_depth(layer.convolution_param)
    layer.strict_dim = False  # C3D stores a bias with five axes


def _pooling_3d(layer: LayerParameter) -> None:
    _move_fields(_take(layer, "pooling3d_param"), layer.pooling_param)
    _require_depth(layer.pooling_param)


def _move_fields(source: Any, target: Any) -> None:
    for field, value in source.ListFields():
        many = target.DESCRIPTOR.fields_by_name[field.name].is_repeated
        _give(target, field.name, [value] if many else value, f"{field.name} of {source.DESCRIPTOR.name}")


def _require_depth(window: Any) -> None:
    if not window.HasField("kernel_depth"):
        raise DefinitionError("kernel_depth is missing.")


def _c3d_window(window: Any) -> None:
    """C3D gives the size in time by one name, and by the usual one the size in space."""
    if not (window.HasField("kernel_depth") or window.HasField("temporal_stride") or window.HasField("temporal_pad")):
        return
    _require_depth(window)
    given = {field.name: list(value) if field.is_repeated else [value] for field, value in window.ListFields()}
    for field, in_time in _C3D_WINDOW.items():
        in_space = given.get(field, {"stride": [1], "pad": [0]}.get(field, []))
        if len(in_space) != 1:
            raise DefinitionError(f"with kernel_depth, {field} must be given once.")
        window.ClearField(field)
        _give(window, _WINDOW[field], {"dim": [_take(window, in_time), *in_space * 2]}, in_time)


def _convolution_fields(layer: LayerParameter) -> None:
    param: Any = layer.convolution_param
    given = param.ListFields()  # by number
    if not given or given[-1][0].number < _FORKS_NUMBERS:
        return  # as nearly all do, and a net has hundreds
    _c3d_window(param)
    for field, shape in _WINDOW.items():
        if param.HasField(shape):
            _give(param, field, list(_take(param, shape).dim), shape)
    if param.HasField("hole"):
        _give(param, "dilation", [_take(param, "hole")], "hole")
    if param.HasField("hole_h") != param.HasField("hole_w"):
        raise DefinitionError("hole_h and hole_w must be given together.")
    if param.HasField("hole_h"):
        _give(param, "dilation", [_take(param, "hole_h"), _take(param, "hole_w")], "hole_h")


def _crop_size(layer: LayerParameter) -> None:
    transform: Any = layer.transform_param
    for old, new in ("crop_height", "crop_h"), ("crop_width", "crop_w"):
        if transform.HasField(old):
            _give(transform, new, _take(transform, old), old)


def _has_label(layer: LayerParameter) -> None:
    if (param := layer.image_data_param).HasField("has_label"):
        _give(param, "label_type", "PIXEL" if _take(param, "has_label") else "NONE", "has_label")


def _transpose(layer: LayerParameter) -> None:
    _give(layer.permute_param, "order", list(_take(layer, "transpose_param").dim), "dim")
    if not layer.permute_param.order:
        raise DefinitionError("transpose_param needs a dim for each axis.")


def _reverse(layer: LayerParameter) -> None:
    layer.flip_param.axis.append(_take(layer, "reverse_param").axis)


def _whole_items(written: str) -> Rewrite:
    """Most forks with these types normalise a whole item, and a few each pixel."""

    def assume(layer: LayerParameter) -> None:
        if not (param := layer.normalize_param).HasField("across_spatial"):
            param.across_spatial, param.assumed_for = True, written

    return assume


def _reorg(layer: LayerParameter, order: str, stride: int, stride_name: str) -> None:
    if not stride:
        raise DefinitionError(f"{stride_name} is missing.")
    _give(layer, "reorg_param", {"stride": stride, "order": order}, stride_name)


def _tiling(layer: LayerParameter) -> None:
    _reorg(layer, "PIXEL_SHUFFLE", _take(layer, "tiling_param").tile_dim, "tile_dim")


def _gs_tiling(layer: LayerParameter) -> None:
    param = _take(layer, "gs_tiling_param")
    _reorg(layer, "DEPTH_TO_SPACE" if param.reverse else "SPACE_TO_DEPTH", param.stride, "stride")


def _pass_through(layer: LayerParameter) -> None:
    param = _take(layer, "pass_through_param")
    if param.block_height != param.block_width:
        raise DefinitionError("block_height and block_width must be equal.")
    _reorg(layer, "SPACE_TO_DEPTH", param.block_height, "block_height")


def _reorg_reverse(layer: LayerParameter) -> None:
    if _take(layer.reorg_param, "reverse"):
        _give(layer.reorg_param, "order", ReorgParameter.DEPTH_TO_SPACE, "reverse")


def _deephi_resize(layer: LayerParameter) -> None:
    param, interp = _take(layer, "deephi_resize_param"), layer.interp_param
    if not param.HasField("resize_type"):
        warn(f"DeephiResize layer '{layer.name}' has no resize_type, and is taken as NEAREST. The other is BILINEAR.")
    interp.method = interp.NEAREST if param.resize_type == param.NEAREST else interp.HALF_PIXEL
    if param.new_height and param.new_width:
        _give(interp, "height", param.new_height, "new_height")
        _give(interp, "width", param.new_width, "new_width")
    elif param.scale_h and param.scale_w and not (param.new_height or param.new_width):
        interp.scale_h, interp.scale_w = param.scale_h, param.scale_w
    else:
        raise DefinitionError("give new_height and new_width, or scale_h and scale_w.")
    _prefer_upsample(layer)


def _converters_upsample(layer: LayerParameter) -> None:
    """The Upsample of ONNX converters shares no field with SegNet's or with Darknet converters'."""
    given = {field.name for field, _ in layer.upsample_param.ListFields()}
    theirs = given & {"height", "width", "height_scale", "width_scale", "mode"}
    if not theirs or layer.type != "Upsample" or layer.type in users_types:
        return
    if others := given - theirs:
        raise DefinitionError(f"{min(theirs)} and {min(others)} belong to the Upsample layers of different forks.")
    param, interp = _take(layer, "upsample_param"), layer.interp_param
    layer.type = "Interp"
    interp.method = interp.NEAREST if param.mode == param.NEAREST else interp.ALIGN_CORNERS
    if len(layer.bottom) == 2:
        return
    if given >= {"height", "width"}:
        interp.height, interp.width = param.height, param.width
    elif min(param.height_scale, param.width_scale) > 0:
        interp.scale_h, interp.scale_w = param.height_scale, param.width_scale
    else:
        raise DefinitionError("give a second bottom, or height and width, or a positive height_scale and width_scale.")
    _prefer_upsample(layer)


def _prefer_upsample(layer: LayerParameter) -> None:
    """An Interp that only repeats pixels is an Upsample, which needs no look-up and keeps a quantised net in int8."""
    param = layer.interp_param
    is_whole = param.scale_h == param.scale_w and param.scale_h.is_integer() and 1 <= param.scale_h < 2**31
    if is_whole and param.method == InterpParameter.NEAREST and len(layer.bottom) < 2:
        layer.type = "Upsample"
        layer.upsample_param.scale = int(_take(layer, "interp_param").scale_h)


def _dropping(block: Any) -> Rewrite:
    def drop(layer: LayerParameter) -> None:
        if layer.type not in users_types:
            layer.ClearField(block)

    return drop


TYPES: dict[str, tuple[str, Rewrite | None]] = {
    "Convolution3D": ("Convolution", _convolution_3d),  # C3D
    "Pooling3D": ("Pooling", _pooling_3d),
    "NdConvolution": ("Convolution", None),  # video-caffe
    "NdPooling": ("Pooling", None),
    "Transpose": ("Permute", _transpose),  # CTPN and caffe_ocr
    "Reverse": ("Flip", _reverse),
    # The forks for faces and embeddings:
    **{name: ("Normalize", _whole_items(name)) for name in ("L2Norm", "L2Normalization", "Normalization", "NormL2")},
    "Tiling": ("Reorg", _tiling),  # VPGNet
    "GSTiling": ("Reorg", _gs_tiling),  # Vitis AI
    "DeephiResize": ("Interp", _deephi_resize),
    "FixedNeuron": ("Power", None),  # which is the identity by default
    "ConvolutionFixed": ("Convolution", None),
    "InnerProductFixed": ("InnerProduct", None),
    "PassThrough": ("Reorg", _pass_through),  # NNIE
}
"""A fork's type, our type, and what carries its settings over."""

BLOCKS: dict[str, Rewrite] = {
    "convolution_param": _convolution_fields,
    "pooling_param": lambda layer: _c3d_window(layer.pooling_param),
    "transform_param": _crop_size,
    "image_data_param": _has_label,
    "reorg_param": _reorg_reverse,
    "upsample_param": _converters_upsample,
    **{block: _dropping(block) for block in _FIXED_POINT_BLOCKS},
}
"""The blocks that may hold forks' fields, and what rewrites those."""
