"""What OpenCV makes of a layer's settings and weights, written as the definition and the weights of one of ours."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import le, lt

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import Message

from caffelite.dnn import activations, custom, lenient
from caffelite.dnn.lenient import become
from caffelite.dnn.settings import Settings, fill
from caffelite.errors import DefinitionError
from caffelite.layers.base import layer_class
from caffelite.layers.op_layer import Elementwise
from caffelite.proto import StoredBlob, encode_blob
from caffelite.proto.caffe_pb2 import LayerParameter, ResampleParameter

_ALIASES = {"ChannelsPReLU": "PReLU", "Identity": "Power", "Softplus": "BNLL"}
_WEIGHTED = "batch_norm_param", "convolution_param", "inner_product_param", "norm_param", "prelu_param", "scale_param"
"""The blocks of layers whose `param` entries can tell which fork's they are, or that they need no stored weights."""


@dataclass
class Draft:
    """A layer that is being rewritten."""

    param: LayerParameter
    settings: Settings
    stored: list[StoredBlob]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [blob.data.shape for blob in self.stored]

    def number(self, name: str, default: float) -> float:
        value = self.settings.get(name, [default])[0]
        try:
            return float(value == "true" if value in ("true", "false") else value)
        except ValueError:
            raise DefinitionError(f"{name} must be a number, not {value!r}") from None


def rewrite(written: LayerParameter, settings: Settings, stored: Sequence[StoredBlob]) -> Draft:
    """Its arguments stay as they are."""
    layer = Draft(copy.deepcopy(written), settings, list(stored))
    param = layer.param
    _forget_training(layer)
    if custom.delegate(param, settings):
        param.blobs.extend(encode_blob(blob.data) for blob in stored)
    elif param.type in _TYPES:
        block, rule = _TYPES[param.type]
        param.type = _ALIASES.get(param.type, param.type)
        if written.type != "Normalize":  # its blocks tell which fork's it is
            _clear(param, *(name for name in _blocks(param) if name != block))
        if block not in _WEIGHTED or (stored and param.type not in ("BatchNorm", "Normalize")):
            del param.param[:]
        if block:
            fill(getattr(param, block), settings)
        if rule:
            rule(layer)
        if len(param.bottom) > 1 and issubclass(layer_class(param.type) or object, Elementwise):
            _apply_to_each(param)
    return layer


def _apply_to_each(param: LayerParameter) -> None:
    activation = text_format.MessageToString(param)
    _clear(param, *_blocks(param))
    become(param, lenient.Each, activation=activation)


def _blocks(param: LayerParameter) -> list[str]:
    return [field.name for field, _ in param.ListFields() if field.name.endswith("_param") and not field.is_extension]


def _clear(message: Message, *names: str) -> None:
    for name in names:
        message.ClearField(name)


def _forget_training(layer: Draft) -> None:
    _clear(layer.param, "include", "exclude", "phase", "loss_weight", "propagate_down")
    for spec in layer.param.param if layer.stored else ():
        spec.ClearField("name")  # it has weights of its own


def _settle_windows(block: Message) -> None:
    """Where Caffe would refuse them: a pair `_h` and `_w` overrides the plain field, and half a pair is ignored."""
    for plain, stem in ("kernel_size", "kernel"), ("stride", "stride"), ("pad", "pad"):
        written = {field.name for field, _ in block.ListFields()}
        pair = {f"{stem}_h", f"{stem}_w"}
        if pair <= written:
            block.ClearField(plain)
        elif plain in written or plain == "stride":
            _clear(block, *pair)


def _convolution(layer: Draft) -> None:
    param = layer.param.convolution_param
    _settle_windows(param)
    if not layer.stored or len(shape := layer.shapes[0]) < 3:
        return
    del layer.stored[2:]
    _clear(param, "weight_filler", "bias_filler")
    param.bias_term = len(layer.stored) == 2
    if layer.param.type == "ConvolutionDepthwise":
        param.num_output = shape[0]
    if layer.param.type != "Deconvolution":
        sides = list(param.pad) if len(param.pad) == 2 * len(shape[2:]) else []
        del param.pad[: len(sides)]
        become(layer.param, lenient.Convolution, channels_per_group=shape[1], sides=sides)
    elif shape[1] and param.num_output % shape[1] == 0:
        param.group = param.num_output // shape[1]


def _inner_product(layer: Draft) -> None:
    param = layer.param.inner_product_param
    if not layer.stored:
        return
    del layer.stored[1 + param.bias_term :]
    _clear(param, "weight_filler", "bias_filler")
    weights = layer.stored[0].data
    if param.num_output and weights.size % param.num_output == 0 and not param.transpose:
        layer.stored[0] = StoredBlob(weights.reshape(param.num_output, -1))


def _pooling(layer: Draft) -> None:
    param = layer.param.pooling_param
    _settle_windows(param)
    kernel = param.kernel_h or param.kernel_size, param.kernel_w or param.kernel_size
    strides = param.stride_h or param.stride, param.stride_w or param.stride
    pads = param.pad_h or param.pad, param.pad_w or param.pad
    may_overshoot = param.pool == param.MAX and any(map(lt, kernel, strides))
    if all(kernel) and (may_overshoot or any(map(le, kernel, pads))):
        become(layer.param, lenient.Pooling)


def _scale(layer: Draft) -> None:
    param = layer.param
    if param.type == "Shift":
        param.type, param.scale_param.bias_term, param.scale_param.axis = "Scale", True, 0
    if len(param.bottom) == 2 and layer.stored and not param.scale_param.bias_term:
        del param.bottom[1]
    if 1 <= len(param.bottom) - 1 + len(layer.stored) <= 2:
        del param.param[:]
        become(param, lenient.Scale, shapes=layer.shapes)


def _prelu(layer: Draft) -> None:
    if len(layer.stored) == 1:
        become(layer.param, lenient.PReLU, shapes=layer.shapes)


def _batch_norm(layer: Draft) -> None:
    """The third blob, by which the statistics are divided, may be missing."""
    if len(layer.stored) in (2, 4):
        layer.stored.insert(2, StoredBlob(np.ones(1, np.float32)))
    if len(layer.stored) == 3:
        del layer.param.param[:]
        _clear(layer.param.batch_norm_param, "scale_filler", "bias_filler")


def _normalize(layer: Draft) -> None:
    """The weights say whether there is a scale, and whether the channels share it."""
    param = layer.param
    if param.type == "NormalizeBBox":
        param.type = "Normalize"
        param.norm_param.SetInParent()
    if param.HasField("norm_param"):
        del param.param[:]
        layer.stored = layer.stored or [StoredBlob(np.ones((), np.float32))]
        param.norm_param.channel_shared = layer.stored[0].data.size == 1


def _mvn(layer: Draft) -> None:
    become(layer.param, lenient.MVN, across_batch=bool(layer.number("across_batch", False)))


def _lrn(layer: Draft) -> None:
    layer.param.lrn_param.k = layer.number("bias", layer.param.lrn_param.k)


def _softmax(layer: Draft) -> None:
    param = layer.param
    if param.type == "SoftMax":  # ONNX's, whose axis is by default the last
        param.type = "Softmax"
        if not param.softmax_param.HasField("axis"):
            param.softmax_param.axis = -1
    if layer.number("log_softmax", False):
        become(param, lenient.LogSoftmax)


def _relu6(layer: Draft) -> None:
    if layer.settings.keys() & {"min_value", "max_value"}:
        layer.param.type = "Clip"
        layer.param.clip_param.min = layer.number("min_value", 0)
        layer.param.clip_param.max = layer.number("max_value", 6)


def _formula(layer: Draft) -> None:
    function = layer.param.type
    names = list(inspect.signature(activations.FORMULAS[function]).parameters)[1:]
    arguments = {name: layer.number(name, 0) for name in names if name in layer.settings}
    become(layer.param, activations.Formula, function=function, arguments=arguments)


def _resize(layer: Draft) -> None:
    methods = {"nearest": ResampleParameter.NEAREST, "bilinear": ResampleParameter.LINEAR}
    if (method := layer.settings.get("interpolation", [""])[0]) not in methods:
        raise DefinitionError(f"interpolation must be {' or '.join(methods)}, not {method!r}")
    if layer.number("align_corners", False):
        raise DefinitionError("align_corners is not supported. An Interp layer aligns the corners.")
    layer.param.type, param = "Resample", layer.param.resample_param
    param.type, param.antialias, param.half_pixel = methods[method], False, bool(layer.number("half_pixel_centers", 0))
    if "zoom_factor" in layer.settings:
        param.factor = layer.number("zoom_factor", 1)


def _concat(layer: Draft) -> None:
    if layer.param.concat_param.HasField("axis"):
        layer.param.concat_param.ClearField("concat_dim")


def _silence(layer: Draft) -> None:
    if layer.param.top:
        layer.param.type = "Split"


def _slice(layer: Draft) -> None:
    """The last parts need no tops."""
    param, points = layer.param, len(layer.param.slice_param.slice_point)
    if param.slice_param.HasField("axis"):
        param.slice_param.ClearField("slice_dim")
    param.top.extend([f"{top}#part{n}" for top in param.top[:1] for n in range(len(param.top), points + 1)])


def _prior_box(layer: Draft) -> None:
    priors = layer.param.prior_box_param
    priors.clip, priors.fractional_sizes = priors.clip or not priors.HasField("clip"), True


def _detection_output(layer: Draft) -> None:
    output = layer.param.detection_output_param
    output.layout, output.confidence_threshold = output.OPENCV, output.confidence_threshold
    output.ClearField("save_output_param")
    fill(output.nms_param, layer.settings)


def _proposal(layer: Draft) -> None:
    layer.param.proposal_param.min_size = 0
    become(layer.param, lenient.Proposal)


def _resample(layer: Draft) -> None:
    """The first pixels of the two images coincide, and nothing is smoothed."""
    param = layer.param.resample_param
    param.half_pixel = param.antialias = False


def _data_augmentation(layer: Draft) -> None:
    """It subtracts the means of the image's own channels, whatever means are stored."""
    layer.stored.clear()
    layer.param.type, layer.param.mvn_param.normalize_variance = "MVN", False


def _accum(layer: Draft) -> None:
    """`size_divisible_by` rounds down, and so only cancels `top_height` and `top_width`."""
    if (param := layer.param.accum_param).size_divisible_by:
        _clear(param, "size_divisible_by", "top_height", "top_width")


_TYPES: dict[str, tuple[str, Callable[[Draft], None] | None]] = {
    **dict.fromkeys(["AbsVal", "Axpy", "BNLL", "Identity", "Input", "Mish", "Sigmoid"], ("", None)),
    **dict.fromkeys(["Softplus", "Split", "TanH"], ("", None)),
    **dict.fromkeys(activations.FORMULAS, ("", _formula)),
    **dict.fromkeys(
        activations.IN_NUMPY, ("", lambda layer: become(layer.param, activations.InNumpy, function=layer.param.type))
    ),
    **dict.fromkeys(["Convolution", "ConvolutionDepthwise", "Deconvolution"], ("convolution_param", _convolution)),
    **dict.fromkeys(["Normalize", "NormalizeBBox"], ("norm_param", _normalize)),
    **dict.fromkeys(["PReLU", "ChannelsPReLU"], ("prelu_param", _prelu)),
    **dict.fromkeys(["Scale", "Shift"], ("scale_param", _scale)),
    **dict.fromkeys(["Softmax", "SoftMax"], ("softmax_param", _softmax)),
    "Accum": ("accum_param", _accum),
    "BatchNorm": ("batch_norm_param", _batch_norm),
    "Concat": ("concat_param", _concat),
    "Correlation": ("correlation_param", None),
    "Crop": ("crop_param", None),
    "DataAugmentation": ("", _data_augmentation),
    "DetectionOutput": ("detection_output_param", _detection_output),
    "Dropout": ("dropout_param", lambda layer: layer.param.dropout_param.ClearField("sample_weights_test")),
    "ELU": ("elu_param", None),
    "Eltwise": ("eltwise_param", lambda layer: become(layer.param, lenient.Eltwise)),
    "Exp": ("exp_param", None),
    "Flatten": ("flatten_param", None),
    "FlowWarp": ("", None),
    "InnerProduct": ("inner_product_param", _inner_product),
    "Interp": ("interp_param", None),
    "LRN": ("lrn_param", _lrn),
    "Log": ("log_param", None),
    "MVN": ("mvn_param", _mvn),
    "PSROIPooling": ("psroi_pooling_param", None),
    "Permute": ("permute_param", None),
    "Pooling": ("pooling_param", _pooling),
    "Power": ("power_param", None),
    "PriorBox": ("prior_box_param", _prior_box),
    "Proposal": ("proposal_param", _proposal),
    "ROIPooling": ("roi_pooling_param", None),
    "ReLU": ("relu_param", None),
    "ReLU6": ("relu6_param", _relu6),
    "Resample": ("resample_param", _resample),
    "Reshape": ("reshape_param", lambda layer: become(layer.param, lenient.Reshape)),
    "Resize": ("resample_param", _resize),
    "ShuffleChannel": ("shuffle_channel_param", None),
    "Silence": ("", _silence),
    "Slice": ("slice_param", _slice),
    "Swish": ("swish_param", None),
}
"""For each of OpenCV's types: the block that holds its settings, and what else is to be done."""

OPENCV_TYPES = frozenset(_TYPES)
