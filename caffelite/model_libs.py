"""The net builders of the SSD fork, under its names: VGG, ZF, ResNet and Inception bodies, and the multibox head.

Each adds layers to a NetSpec, after the top named `from_layer`. Layers get the names and settings that the fork gives
them, so that its published weights fit. Scripts use `from caffe.model_libs import *`, and count on it for `os`,
`caffe`, `caffe_pb2`, `L` and `P` too.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import caffelite as caffe
from caffelite.errors import DefinitionError
from caffelite.files import StrPath
from caffelite.net_spec import NetSpec, Top
from caffelite.net_spec import layers as L
from caffelite.net_spec import params as P
from caffelite.proto import caffe_pb2

__all__ = [
    "ConvBNLayer", "CreateAnnotatedDataLayer", "CreateMultiBoxHead", "InceptionTower", "InceptionV3Body", "L", "P",
    "ResBody", "ResNet101Body", "ResNet152Body", "UnpackVariable", "VGGNetBody", "ZFNetBody", "caffe", "caffe_pb2",
    "check_if_exist", "make_if_not_exist", "os",
]  # fmt: skip

_Settings = dict[str, Any]
_Size = int | Sequence[int]  # for both axes, or as height and width

_MAX, _AVE = P.Pooling.MAX, P.Pooling.AVE


def check_if_exist(path: StrPath) -> bool:
    return Path(path).exists()


def make_if_not_exist(path: StrPath) -> None:
    Path(path).mkdir(parents=True, exist_ok=True)


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """A list of `num` values, from that many or from one."""
    values = _listed(var)
    if len(values) not in (1, num):
        raise DefinitionError(f"expected one value or {num}, but got {var!r}")
    return values if len(values) == num else values * num


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _top(net: NetSpec, name: str) -> Top:
    if name not in net:
        raise DefinitionError(f"the net has no top '{name}'; it has {', '.join(net.tops) or 'none'}")
    top: Top = net[name]
    return top


def _rates(lr_mult: float, decay_mult: float = 0) -> _Settings:
    return {"lr_mult": lr_mult, "decay_mult": decay_mult}


def _constant(value: float) -> _Settings:
    return {"type": "constant", "value": value}


def _weights_and_bias(lr_mult: float = 1, decay_mult: float = 1) -> _Settings:
    return {
        "param": [_rates(lr_mult, decay_mult), _rates(2 * lr_mult)],
        "weight_filler": {"type": "xavier"},
        "bias_filler": _constant(0),
    }


# ---- Blocks ----


def CreateAnnotatedDataLayer(
    source: StrPath, batch_size: int = 32, backend: int = P.Data.LMDB, output_label: bool = True, train: bool = True,
    label_map_file: StrPath = "", anno_type: int | None = None, transform_param: Mapping[str, Any] | None = None,
    batch_sampler: Sequence[Mapping[str, Any]] = ({},),
) -> Any:  # fmt: skip
    """The tops of an AnnotatedData layer: the images and, with `output_label`, the boxes."""
    annotated: _Settings = {"label_map_file": label_map_file, "batch_sampler": batch_sampler}
    if anno_type is not None:
        annotated["anno_type"] = anno_type
    return L.AnnotatedData(
        name="data",
        ntop=2 if output_label else 1,
        include={"phase": caffe_pb2.TRAIN if train else caffe_pb2.TEST},
        data_param={"source": source, "batch_size": batch_size, "backend": backend},
        transform_param=transform_param or {},
        annotated_data_param=annotated,
    )


def ConvBNLayer(
    net: NetSpec, from_layer: str, out_layer: str, use_bn: bool, use_relu: bool, num_output: int, kernel_size: _Size,
    pad: _Size, stride: _Size, dilation: int = 1, use_scale: bool = True, lr_mult: float = 1, conv_prefix: str = "",
    conv_postfix: str = "", bn_prefix: str = "", bn_postfix: str = "_bn", scale_prefix: str = "",
    scale_postfix: str = "_scale", bias_prefix: str = "", bias_postfix: str = "_bias", **bn_params: Any,
) -> None:  # fmt: skip
    """A Convolution; with `use_bn`, a BatchNorm and a Scale (or else a Bias); with `use_relu`, a ReLU.

    Each is named `out_layer` between its prefix and postfix. `bn_params` are `eps`, `moving_average_fraction` and
    `use_global_stats`, which also freezes the Scale or Bias.
    """
    name = f"{conv_prefix}{out_layer}{conv_postfix}"
    settings = _window(kernel_size, pad, stride) | ({"dilation": dilation} if dilation > 1 else {})
    if use_bn:
        settings |= {
            "param": _rates(lr_mult, 1),
            "weight_filler": {"type": "gaussian", "std": 0.01},
            "bias_term": False,
        }
    else:
        settings |= _weights_and_bias(lr_mult)
    net[name] = L.Convolution(_top(net, from_layer), num_output=num_output, **settings)

    if use_bn:
        if bn_params.get("use_global_stats"):
            statistics, rates = {"use_global_stats": True}, _rates(0)
        else:
            statistics = {"moving_average_fraction": bn_params.get("moving_average_fraction", 0.999)}
            rates = _rates(lr_mult)
        normalized = net[f"{bn_prefix}{out_layer}{bn_postfix}"] = L.BatchNorm(
            net[name], in_place=True, param=[_rates(0)] * 3, eps=bn_params.get("eps", 0.001), **statistics
        )
        if use_scale:
            net[f"{scale_prefix}{out_layer}{scale_postfix}"] = L.Scale(
                normalized, in_place=True, param=[rates] * 2, filler=_constant(1), bias_term=True,
                bias_filler=_constant(0),
            )  # fmt: skip
        else:
            net[f"{bias_prefix}{out_layer}{bias_postfix}"] = L.Bias(
                normalized, in_place=True, param=rates, filler=_constant(0)
            )
    if use_relu:
        net[f"{name}_relu"] = L.ReLU(net[name], in_place=True)


def _window(kernel_size: _Size, pad: _Size, stride: _Size) -> _Settings:
    """A convolution's geometry, spelled by axis only if the axes differ."""
    pairs = [UnpackVariable(size, 2) for size in (kernel_size, pad, stride)]
    heights, widths = zip(*pairs, strict=True)
    if heights == widths:
        return dict(zip(("kernel_size", "pad", "stride"), heights, strict=True))
    return dict(zip(("kernel_h", "pad_h", "stride_h", "kernel_w", "pad_w", "stride_w"), heights + widths, strict=True))


# ---- ZF and VGG ----


class _Chain:
    """Adds layers to a net, each of which reads the one before."""

    def __init__(self, net: NetSpec, from_layer: str) -> None:
        self.net, self.top = net, _top(net, from_layer)

    def add(self, name: str, kind: str, **settings: Any) -> None:
        self.top = self.net[name] = getattr(L, kind)(self.top, **settings)

    def convolve(self, name: str, num_output: int, kernel_size: int, **window: int) -> None:
        self.add(name, "Convolution", num_output=num_output, kernel_size=kernel_size, **window, **_weights_and_bias())

    def rectify(self, name: str) -> None:
        self.add(name, "ReLU", in_place=True)

    def pool(self, name: str, kernel_size: int, **window: int) -> None:
        self.add(name, "Pooling", pool=_MAX, kernel_size=kernel_size, **window)

    def fc6_and_fc7(self, fc6_window: Mapping[str, int] | None, reduced: bool, dropout: bool) -> None:
        """They are convolutions if fc6 has a window, and otherwise inner products."""
        for number, window in (6, fc6_window), (7, {"kernel_size": 1}):
            if fc6_window and window:
                self.convolve(f"fc{number}", 1024 if reduced else 4096, **window)
            else:
                self.add(f"fc{number}", "InnerProduct", num_output=4096)
            self.rectify(f"relu{number}")
            if dropout:
                self.add(f"drop{number}", "Dropout", dropout_ratio=0.5, in_place=True)


def _freeze(net: NetSpec, names: Iterable[str]) -> NetSpec:
    for name in names:
        if name in net:
            NetSpec.update(net, name, _weights_and_bias(lr_mult=0, decay_mult=0))
    return net


_ZF_FC6 = {  # by (dilated, reduced)
    (True, True): {"kernel_size": 3, "pad": 5, "dilation": 5},
    (True, False): {"kernel_size": 6, "pad": 5, "dilation": 2},
    (False, True): {"kernel_size": 3, "pad": 2, "dilation": 2},
    (False, False): {"kernel_size": 6, "pad": 2},
}


def ZFNetBody(
    net: NetSpec, from_layer: str, need_fc: bool = True, fully_conv: bool = False, reduced: bool = False,
    dilated: bool = False, dropout: bool = True, need_fc8: bool = False, freeze_layers: Iterable[str] = (),
) -> NetSpec:  # fmt: skip
    """Zeiler and Fergus's net. The switches are those of `VGGNetBody`; `need_fc8` adds ImageNet's classifier."""
    chain = _Chain(net, from_layer)
    for number, channels, kernel in (1, 96, 7), (2, 256, 5):
        chain.convolve(f"conv{number}", channels, kernel, pad=kernel // 2, stride=2)
        chain.rectify(f"relu{number}")
        chain.add(
            f"norm{number}", "LRN", local_size=3, alpha=5e-5, beta=0.75, norm_region=P.LRN.WITHIN_CHANNEL,
            engine=P.LRN.CAFFE,
        )  # fmt: skip
        chain.pool(f"pool{number}", 3, pad=1, stride=2)
    for number, channels in (3, 384), (4, 384), (5, 256):
        chain.convolve(f"conv{number}", channels, 3, pad=1)
        chain.rectify(f"relu{number}")
    if need_fc:
        chain.pool("pool5", 3, pad=1, stride=1 if dilated else 2)
        chain.fc6_and_fc7(_ZF_FC6[bool(dilated), bool(reduced)] if fully_conv else None, reduced, dropout)
    if need_fc8:
        if fully_conv:
            chain.convolve("fc8", 1000, 1)
        else:
            chain.add("fc8", "InnerProduct", num_output=1000)
        chain.add("prob", "Softmax")
    return _freeze(net, freeze_layers)


_VGG_STAGES = {1: (64, 2), 2: (128, 2), 3: (256, 3), 4: (512, 3), 5: (512, 3)}  # channels, and convolutions


def VGGNetBody(
    net: NetSpec, from_layer: str, need_fc: bool = True, fully_conv: bool = False, reduced: bool = False,
    dilated: bool = False, nopool: bool = False, dropout: bool = True, freeze_layers: Iterable[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:  # fmt: skip
    """VGG-16, up to conv5_3 or with `need_fc` up to fc7.

    `fully_conv` makes fc6 and fc7 convolutions, which `reduced` cuts to 1,024 channels. With `dilated`, pool5 keeps the
    resolution and fc6 is dilated to match; `dilate_pool4` does so from pool4 on. `nopool` puts strided convolutions in
    place of the poolings. The layers in `freeze_layers` do not learn.
    """
    chain = _Chain(net, from_layer)
    dilate_pool4 = dilate_pool4 and not nopool
    dilation = 2 if dilate_pool4 else 1
    for stage, (channels, depth) in _VGG_STAGES.items():
        window = {"pad": dilation, "dilation": dilation} if stage == 5 else {"pad": 1}
        for number in range(1, depth + 1):
            chain.convolve(f"conv{stage}_{number}", channels, 3, **window)
            chain.rectify(f"relu{stage}_{number}")
        if stage == 5 and not need_fc:
            return _freeze(net, freeze_layers)
        keeps_resolution = {4: dilate_pool4, 5: dilated}.get(stage)
        if nopool:
            chain.convolve(f"conv{stage}_{depth + 1}", channels, 3, pad=1, stride=1 if keeps_resolution else 2)
        elif keeps_resolution:
            chain.pool(f"pool{stage}", 3, pad=1, stride=1)
        else:
            chain.pool(f"pool{stage}", 2, stride=2)

    kernel = 3 if reduced else 7
    dilation *= (2 if dilated else 1) * (3 if reduced else 1)
    window = {"kernel_size": kernel, "pad": kernel // 2 * dilation, "dilation": dilation}
    chain.fc6_and_fc7(window if fully_conv else None, reduced, dropout)
    return _freeze(net, freeze_layers)


# ---- ResNet ----


def _resnet_names(conv: str, block: str) -> _Settings:
    return {
        "conv_prefix": conv,
        "bn_prefix": f"bn{block}_",
        "bn_postfix": "",
        "scale_prefix": f"scale{block}_",
        "scale_postfix": "",
    }


def ResBody(
    net: NetSpec, from_layer: str, block_name: str, out2a: int, out2b: int, out2c: int, stride: int, use_branch1: bool,
    dilation: int = 1, **bn_param: Any,
) -> None:  # fmt: skip
    """A bottleneck block, whose top is `res<block_name>`. With `use_branch1`, its shortcut is a projection."""
    block = f"res{block_name}"
    common = _resnet_names(f"{block}_", block_name) | bn_param
    shortcut = from_layer
    if use_branch1:
        ConvBNLayer(net, from_layer, "branch1", True, False, out2c, 1, 0, stride, **common)
        shortcut = f"{block}_branch1"
    ConvBNLayer(net, from_layer, "branch2a", True, True, out2a, 1, 0, stride, **common)
    ConvBNLayer(net, f"{block}_branch2a", "branch2b", True, True, out2b, 3, dilation, 1, dilation, **common)
    ConvBNLayer(net, f"{block}_branch2b", "branch2c", True, False, out2c, 1, 0, 1, **common)
    net[block] = L.Eltwise(net[shortcut], net[f"{block}_branch2c"])
    net[f"{block}_relu"] = L.ReLU(net[block], in_place=True)


def ResNet101Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    """Up to res5c or pool5. With `use_dilation_conv5`, the last stage keeps the resolution and is dilated."""
    return _resnet(net, from_layer, (4, 23), use_pool5, use_dilation_conv5, bn_param)


def ResNet152Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    """Up to res5c or pool5. With `use_dilation_conv5`, the last stage keeps the resolution and is dilated."""
    return _resnet(net, from_layer, (8, 36), use_pool5, use_dilation_conv5, bn_param)


def _resnet(
    net: NetSpec, from_layer: str, depths: tuple[int, int], use_pool5: bool, dilated: bool, bn_param: _Settings
) -> NetSpec:
    """`depths` counts the blocks of stages 3 and 4."""
    ConvBNLayer(net, from_layer, "conv1", True, True, 64, 7, 3, 2, **_resnet_names("", ""), **bn_param)
    net["pool1"] = L.Pooling(net["conv1"], pool=_MAX, kernel_size=3, stride=2)
    third, fourth = (["a", *(f"b{number}" for number in range(1, depth))] for depth in depths)
    stages = [  # number, names of the blocks, inner channels, stride, dilation
        (2, ["a", "b", "c"], 64, 1, 1),
        (3, third, 128, 2, 1),
        (4, fourth, 256, 2, 1),
        (5, ["a", "b", "c"], 512, 1 if dilated else 2, 2 if dilated else 1),
    ]
    top = "pool1"
    for stage, blocks, width, stride, dilation in stages:
        for block in blocks:
            name, first = f"{stage}{block}", block == "a"
            ResBody(net, top, name, width, width, 4 * width, stride if first else 1, first, dilation, **bn_param)
            top = f"res{name}"
    if use_pool5:
        net["pool5"] = L.Pooling(net[top], pool=_AVE, global_pooling=True)
    return net


# ---- Inception ----


def InceptionTower(
    net: NetSpec, from_layer: str, tower_name: str, layer_params: Iterable[Mapping[str, Any]], **bn_param: Any
) -> Top:
    """A chain of layers, and its last top. Each has a `name` and the arguments of `ConvBNLayer` or of a Pooling."""
    for layer in layer_params:
        settings = dict(layer)
        name = f"{tower_name}/{settings.pop('name')}"
        _inception_layer(net, from_layer, name, settings, bn_param)
        from_layer = name
    return _top(net, from_layer)


def _inception_layer(net: NetSpec, from_layer: str, name: str, settings: _Settings, bn_param: _Settings) -> None:
    if "num_output" in settings:
        ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **settings | bn_param)
    else:
        net[name] = L.Pooling(_top(net, from_layer), **settings)


def _same(channels: int, height: int = 1, width: int | None = None) -> _Settings:
    """A convolution that keeps the size."""
    kernel = [height, width or height]
    return {"num_output": channels, "kernel_size": kernel, "pad": [side // 2 for side in kernel], "stride": 1}


def _valid(channels: int, stride: int) -> _Settings:
    """A 3 x 3 convolution without padding."""
    return {"num_output": channels, "kernel_size": 3, "pad": 0, "stride": stride}


def _smooth(method: int) -> _Settings:
    return {"pool": method, "kernel_size": 3, "pad": 1, "stride": 1}


_HALVE = {"pool": _MAX, "kernel_size": 3, "pad": 0, "stride": 2}
_FORK: _Settings = {}  # stands for a 1 x 3 and a 3 x 1 convolution side by side, joined
_Module = list[tuple[str, list[_Settings]]]  # each tower's place under the module's name, and its layers


def _module_35(pooled: int) -> _Module:
    return [
        ("", [_same(64)]),
        ("/tower", [_same(48), _same(64, 5)]),
        ("/tower_1", [_same(64), _same(96, 3), _same(96, 3)]),
        ("/tower_2", [_smooth(_AVE), _same(pooled)]),
    ]


def _module_17(inner: int) -> _Module:
    return [
        ("", [_same(192)]),
        ("/tower", [_same(inner), _same(inner, 1, 7), _same(192, 7, 1)]),
        ("/tower_1", [_same(inner), _same(inner, 7, 1), _same(inner, 1, 7), _same(inner, 7, 1), _same(192, 1, 7)]),
        ("/tower_2", [_smooth(_AVE), _same(192)]),
    ]


def _module_8(pooling: int) -> _Module:
    return [
        ("", [_same(320)]),
        ("/tower", [_same(384), _FORK]),
        ("/tower_1", [_same(448), _same(384, 3), _FORK]),
        ("/tower_2", [_smooth(pooling), _same(192)]),
    ]


_INCEPTION_STEM = [_valid(32, 2), _valid(32, 1), _same(64, 3), _HALVE, _same(80), _valid(192, 1), _HALVE]
_INCEPTION_MODULES: list[_Module] = [  # the kinds are named for the side of their maps, on an image of 299 x 299
    *map(_module_35, (32, 64, 64)),
    [("", [_valid(384, 2)]), ("/tower", [_same(64), _same(96, 3), _valid(96, 2)]), ("", [_HALVE])],
    *map(_module_17, (128, 160, 160, 192)),
    [
        ("/tower", [_same(192), _valid(320, 2)]),
        ("/tower_1", [_same(192), _same(192, 1, 7), _same(192, 7, 1), _valid(192, 2)]),
        ("", [_HALVE]),
    ],
    *map(_module_8, (_AVE, _MAX)),
]


def InceptionV3Body(net: NetSpec, from_layer: str, output_pred: bool = False, **bn_param: Any) -> NetSpec:
    """Inception v3 under TensorFlow's names, up to mixed_10/join or with `output_pred` up to 1,008 probabilities."""

    uses = Counter[str]()

    def unused(stem: str) -> str:
        """TensorFlow's numbering: conv, conv_1, conv_2."""
        uses[stem] += 1
        return f"{stem}_{uses[stem] - 1}" if uses[stem] > 1 else stem

    def tower(top: str, scope: str, layers: Iterable[_Settings]) -> str:
        for settings in layers:
            if settings is _FORK:
                name = f"{scope}mixed"
                join(name, [tower(top, f"{name}/", [half]) for half in (_same(384, 1, 3), _same(384, 3, 1))])
            else:
                name = unused(scope + ("pool" if "pool" in settings else "conv"))
                _inception_layer(net, top, name, settings, bn_param)
            top = name
        return top

    def join(name: str, tops: Iterable[str]) -> None:
        net[name] = L.Concat(*(net[top] for top in tops), axis=1)

    top = tower(from_layer, "", _INCEPTION_STEM)
    for towers in _INCEPTION_MODULES:
        module = unused("mixed")
        join(f"{module}/join", [tower(top, f"{module}{place}/", layers) for place, layers in towers])
        top = f"{module}/join"
    if output_pred:
        chain = _Chain(net, top)
        chain.add("pool_3", "Pooling", pool=_AVE, kernel_size=8, pad=0, stride=1)
        chain.add("softmax", "InnerProduct", num_output=1008)
        chain.add("softmax_prob", "Softmax")
    return net


# ---- The multibox head ----


def CreateMultiBoxHead(
    net: NetSpec, data_layer: str = "data", num_classes: int = 0, from_layers: Sequence[str] = (),
    use_objectness: bool = False, normalizations: Sequence[float] = (), use_batchnorm: bool = True, lr_mult: float = 1,
    use_scale: bool = True, min_sizes: Sequence[Any] = (), max_sizes: Sequence[Any] = (),
    prior_variance: Sequence[float] = (0.1,), aspect_ratios: Sequence[Any] = (), steps: Sequence[float] = (),
    img_height: int = 0, img_width: int = 0, share_location: bool = True, flip: bool = True, clip: bool = True,
    offset: float = 0.5, inter_layer_depth: Sequence[int] = (), kernel_size: _Size = 1, pad: _Size = 0,
    conf_postfix: str = "", loc_postfix: str = "", **bn_param: Any,
) -> list[Top]:  # fmt: skip
    """Predict boxes from each map in `from_layers`. Returns mbox_loc, mbox_conf, mbox_priorbox and any mbox_objectness.

    `num_classes` counts the background. `use_scale` has no effect, as in the fork. These have an entry for each map:
    - `min_sizes`, and if given `max_sizes`, `aspect_ratios` and `steps`: the settings of its PriorBox;
    - `normalizations`: the initial scale of a Normalize, or -1 for none;
    - `inter_layer_depth`: the channels of a 3 x 3 convolution before the predictions, or 0 for none.
    """
    if num_classes < 1:
        raise DefinitionError(f"num_classes must be positive, but is {num_classes}")
    if not from_layers:
        raise DefinitionError("from_layers names no map to predict from")
    image = _top(net, data_layer)
    maps = zip(
        from_layers,
        _for_each(from_layers, "normalizations", normalizations, -1),
        _for_each(from_layers, "inter_layer_depth", inter_layer_depth, 0),
        _for_each(from_layers, "min_sizes", min_sizes, None),
        _for_each(from_layers, "max_sizes", max_sizes, []),
        _for_each(from_layers, "aspect_ratios", aspect_ratios, []),
        _for_each(from_layers, "steps", steps, 0),
        strict=True,
    )
    common: _Settings = {"clip": clip, "variance": prior_variance, "offset": offset}
    if img_height and img_width:
        common |= {"img_size": img_height} if img_height == img_width else {"img_h": img_height, "img_w": img_width}
    parts = defaultdict[str, list[Top]](list)

    def predict(source: str, kind: str, channels: int, postfix: str = "") -> None:
        name = f"{source}_mbox_{kind}{postfix}"
        ConvBNLayer(net, source, name, use_batchnorm, False, channels, kernel_size, pad, 1, lr_mult=lr_mult, **bn_param)
        net[f"{name}_perm"] = L.Permute(net[name], order=[0, 2, 3, 1])
        net[f"{name}_flat"] = L.Flatten(net[f"{name}_perm"], axis=1)
        parts[kind].append(net[f"{name}_flat"])

    for source, scale, depth, min_size, max_size, aspect_ratio, step in maps:
        priors, count = _priors(source, _listed(min_size), _listed(max_size), _listed(aspect_ratio), flip)
        if step:
            priors["step"] = step
        if scale != -1:
            net[f"{source}_norm"] = L.Normalize(
                _top(net, source), scale_filler=_constant(scale), across_spatial=False, channel_shared=False
            )
            source += "_norm"
        if depth > 0:
            ConvBNLayer(
                net, source, f"{source}_inter", use_batchnorm, True, depth, 3, 1, 1, lr_mult=lr_mult, **bn_param
            )
            source += "_inter"
        predict(source, "loc", count * 4 * (1 if share_location else num_classes), loc_postfix)
        predict(source, "conf", count * num_classes, conf_postfix)
        net[f"{source}_mbox_priorbox"] = L.PriorBox(net[source], image, **priors, **common)
        parts["priorbox"].append(net[f"{source}_mbox_priorbox"])
        if use_objectness:
            predict(source, "objectness", count * 2)

    for kind, tops in parts.items():
        net[f"mbox_{kind}"] = L.Concat(*tops, axis=2 if kind == "priorbox" else 1)
    return [net[f"mbox_{kind}"] for kind in parts]


def _for_each(maps: Sequence[str], name: str, values: Sequence[Any], default: Any) -> Sequence[Any]:
    """An argument's entry for each map. It may be left out if it has a default."""
    if len(values) == 0 and default is not None:
        return [default] * len(maps)
    if len(values) != len(maps):
        raise DefinitionError(f"{name} has {len(values)} entries, but from_layers has {len(maps)}")
    return values


def _priors(
    source: str, min_size: list[float], max_size: list[float], aspect_ratio: list[float], flip: bool
) -> tuple[_Settings, int]:
    """A PriorBox's settings, and how many priors they put in each cell."""
    if max_size and len(max_size) != len(min_size):
        raise DefinitionError(f"'{source}' has {len(min_size)} min_sizes, but {len(max_size)} max_sizes")
    if any(ratio <= 0 for ratio in aspect_ratio):
        raise DefinitionError(f"'{source}' has an aspect ratio of {min(aspect_ratio)}, which is not positive")
    settings: _Settings = {"min_size": min_size, "max_size": max_size}
    if aspect_ratio:
        settings |= {"aspect_ratio": aspect_ratio, "flip": flip}
    ratios = {1, *aspect_ratio, *(1 / ratio for ratio in aspect_ratio if flip)}
    return settings, len({round(ratio, 6) for ratio in ratios}) * len(min_size) + len(max_size)
