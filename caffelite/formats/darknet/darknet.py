"""Darknet's sections, as layers with Darknet's results and the names that OpenCV 4 gives them."""

import struct
from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar

from caffelite.errors import FormatError, warn
from caffelite.formats.darknet.cfg import Section
from caffelite.formats.darknet.translator import INPUT, Handler, Translator

_LOADING = {"dontload": 0, "dontloadscales": 0, "numload": 0}
UNSUPPORTED_KEYS: dict[str, Mapping[str, int | str | None]] = {
    "connected": _LOADING,
    "convolutional": {"flipped": 0, "binary": 0, "xnor": 0, "antialiasing": 0, "coordconv": 0, **_LOADING},
    "detection": {"softmax": 0},
    "maxpool": {"maxpool_depth": 0, "maxpool_zero_nonmax": 0, "antialiasing": 0},
    "region": {"coords": 4, "tree": None, "background": 0},
    "reorg": {"reverse": 0, "flatten": 0, "extra": 0},
    "reorg3d": {"reverse": 0},
    "shortcut": {"weights_type": "none"},
    "softmax": {"tree": None},
}
"""Keys that would change a section's result, with the one value that does not."""

_SHORT_NAMES = {
    "avg": "avgpool",
    "conn": "connected",
    "conv": "convolutional",
    "local_avg": "local_avgpool",
    "max": "maxpool",
    "soft": "softmax",
}
_DEFAULT_ACTIVATIONS = {
    "activation": "linear",
    "connected": "logistic",
    "convolutional": "logistic",
    "logistic": "logistic",
    "sam": "linear",
    "scale_channels": "linear",
    "shortcut": "linear",
}
"""The other sections have no activation."""


def _leaky(slope: float) -> dict[str, Any]:
    return {"type": "ReLU", "relu_param": {"negative_slope": slope}}


def _times(factor: float) -> dict[str, Any]:
    return {"type": "Power", "power_param": {"scale": factor}}


def _reshape(*sizes: int) -> dict[str, Any]:
    return {"type": "Reshape", "reshape_param": {"shape": {"dim": sizes}}}


class Darknet(Translator):
    title = "Darknet"
    dtype = "<f4"
    eps = 1e-6  # OpenCV's; the forks of Darknet differ
    activations: ClassVar = {
        "elu": [{"type": "ELU"}],
        "hardtan": [{"type": "Clip", "clip_param": {"min": -1, "max": 1}}],
        "leaky": [_leaky(0.1)],
        "loggy": [_times(0.5), {"type": "TanH"}],
        "logistic": [{"type": "Sigmoid"}],
        "mish": [{"type": "Mish"}],
        "ramp": [_leaky(0.1 / 1.1), _times(1.1)],
        "relie": [_leaky(0.01)],
        "relu": [{"type": "ReLU"}],
        "relu6": [{"type": "Clip", "clip_param": {"min": 0, "max": 6}}],
        "revleaky": [_leaky(0.1)],
        "selu": [{"type": "ELU", "elu_param": {"alpha": 1.6732}}, _times(1.0507)],
        "silu": [{"type": "Swish"}],
        "swish": [{"type": "Swish"}],
        "tanh": [{"type": "TanH"}],
    }
    unsupported = (
        *("batchnorm", "contrastive", "conv_lstm", "crnn", "deconv", "deconvolutional", "gaussian_yolo", "gru"),
        *("history", "implicit", "implicit_add", "implicit_mul", "iseg", "l2norm", "local", "lrn", "lstm"),
        *("normalization", "rnn"),
        *("gelu", "hard_mish", "lhtan", "plse", "stair"),
        *("normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval"),
    )

    def handlers(self) -> Mapping[str, Handler]:
        copies = "activation", "cost", "detection", "dropout", "empty", "logistic", "silence"
        handlers: dict[str, Handler] = {
            **dict.fromkeys(copies, lambda _, x: self.identity(x)),
            "avgpool": self.avgpool,
            "connected": self.connected,
            "convolutional": self.convolutional,
            "crop": self.crop,
            "local_avgpool": self.local_avgpool,
            "maxpool": self.maxpool,
            "region": self.region,
            "reorg": self.reorg,
            "reorg3d": self.reorg3d,
            "route": self.route,
            "sam": self.sam,
            "scale_channels": self.scale_channels,
            "shortcut": self.shortcut,
            "softmax": self.softmax,
            "upsample": self.upsample,
            "yolo": self.yolo,
        }
        return handlers | {short: handlers[name] for short, name in _SHORT_NAMES.items()}

    def begin(self, net: Section) -> str:
        self._convolutions: dict[int, list[str]] = {}
        """The layers with weights of each convolutional section, by the section's number."""
        return super().begin(net)

    def translate(self, section: Section, handler: Handler) -> str:
        for key, harmless in UNSUPPORTED_KEYS.get(_kind(section), {}).items():
            if differs(section, key, harmless):
                section.refuse(key, "is not supported")
        return super().translate(section, handler)

    def activate(self, section: Section, x: str, default: str = "linear") -> str:
        if _kind(section) in _DEFAULT_ACTIVATIONS:
            return super().activate(section, x, _DEFAULT_ACTIVATIONS[_kind(section)])
        if differs(section, "activation", "linear"):
            warn(f"{section.cite('activation')} is ignored, as it is by Darknet")
        return x

    def header_size(self, content: bytes) -> int:
        """A version of three numbers, and a count of the images seen that is 8 bytes long since version 0.2."""
        major, minor = struct.unpack("<2i", content[:8]) if len(content) >= 8 else (0, 2)
        if not (0 <= major <= 1000 and 0 <= minor <= 1000):
            raise FormatError(f"not Darknet weights, or transposed ones: the header gives version {major}.{minor}")
        return 20 if major * 10 + minor >= 2 else 16

    def convolutional(self, section: Section, x: str) -> str:
        size = section.integer("size", 1)
        normalized = section.flag("batch_normalize") or section.flag("cbn")
        dilation = section.integer("dilation", 1) if size > 1 else 1
        param = {
            "num_output": section.integer("filters"),
            "kernel_size": [size],
            "stride": _strides(section),
            "pad": [dilation * (size // 2 if section.flag("pad") else section.integer("padding", 0, least=0))],
            "dilation": [dilation],
            "group": section.integer("groups", 1),
            "bias_term": not normalized,
        }
        conv = self.add(self.name("conv"), x, type="Convolution", convolution_param=param)
        layers = [conv, self.batch_norm(conv)] if normalized else [conv]
        self._convolutions[len(self.outputs)] = layers
        if "share_index" in section:
            self._share(section, layers)
        elif normalized:
            self.expect(layers[1], "bias", "weights", "mean", "variance")
            self.expect(conv, "weights")
        else:
            self.expect(conv, "bias", "weights")
        return layers[-1]

    def _share(self, section: Section, layers: list[str]) -> None:
        """Give the layers the weights of an earlier convolutional section."""
        number = section.integer("share_index", least=-len(self.outputs))
        owners = self._convolutions.get(number + len(self.outputs) if number < 0 else number, [])
        if owners is layers or list(map(self.parameters, owners)) != list(map(self.parameters, layers)):
            section.refuse("share_index", "must name an earlier convolution with weights of the same shapes")
        self.shared |= {layer: self.shared.get(owner, owner) for layer, owner in zip(layers, owners, strict=True)}

    def connected(self, section: Section, x: str) -> str:
        normalized = section.flag("batch_normalize")
        param = {"num_output": section.integer("output", 1), "bias_term": not normalized}
        product = self.add(self.name("fullyConnected"), x, type="InnerProduct", inner_product_param=param)
        if not normalized:
            self.expect(product, "bias", "weights")
            return product
        norm = self.batch_norm(product)
        self.expect_normalized(product, norm)
        return norm

    def expect_normalized(self, product: str, norm: str) -> None:
        """Note the arrays of a connected section with batch norm."""
        self.expect(norm, "bias")
        self.expect(product, "weights")
        self.expect(norm, "weights", "mean", "variance")

    def maxpool(self, section: Section, x: str) -> str:
        return self.pool(x, "MAX", *_pooling_window(section))

    def local_avgpool(self, section: Section, x: str) -> str:
        """Darknet averages the part of a window that is in the image. Pooling counts the padding, so that is undone."""
        size, stride, pads = _pooling_window(section)
        name = self.name("pool")
        if not any(pads):
            return self.pool(x, "AVE", size, stride, pads)
        mean = self.pool(x, "AVE", size, stride, pads, "/padded")
        ones = self.add(f"{name}/ones", x, type="Power", power_param={"power": 0})
        inside = self.pool(ones, "AVE", size, stride, pads, "/inside")
        factor = self.add(f"{name}/factor", inside, type="Power", power_param={"power": -1})
        return self.add(name, mean, factor, type="Eltwise", eltwise_param={"operation": "PROD"})

    def avgpool(self, section: Section, x: str) -> str:
        if "size" in section:
            warn(f"{section.cite('size')} means nothing to Darknet, whose average is global. Is the dialect robodnn?")
        return self.add(self.name("avgpool"), x, type="Pooling", pooling_param={"pool": "AVE", "global_pooling": True})

    def softmax(self, section: Section, x: str) -> str:
        """Over all of an image's values, in `groups` equal parts. With `spatial`, over the channels of each pixel."""
        groups, temperature = section.integer("groups", 1), section.number("temperature", 1)
        if not temperature:
            section.refuse("temperature", "must not be 0")
        layers = [_times(1 / temperature)] if temperature != 1 else []
        if groups == 1 and (section.flag("spatial") or prod(self.shape(x)[2:]) == 1):
            layers += [{"type": "Softmax"}]
        else:
            layers += [_reshape(0, groups, -1), {"type": "Softmax", "softmax_param": {"axis": 2}}, _reshape(0, -1)]
        return self.chain(self.name("softmax"), x, *layers)

    def crop(self, section: Section, x: str) -> str:
        """The middle of the image, taken from [0, 1] to [-1, 1] unless `noadjust` is set."""
        sizes = section.integer("crop_height"), section.integer("crop_width")
        start = [max(full - size, 0) // 2 for full, size in zip(self.shape(x)[2:], sizes, strict=False)]
        param = {"axis": 2, "start": start, "stop": map(sum, zip(start, sizes, strict=False))}
        x = self.add(self.name("crop"), x, type="Subarray", subarray_param=param)
        if section.flag("noadjust"):
            return x
        self.number += 1
        return self.add(self.name("adjust_crop"), x, type="Power", power_param={"scale": 2, "shift": -1})

    def upsample(self, section: Section, x: str) -> str:
        if section.number("stride", 2) < 0:
            section.refuse("stride", "shrinks the image, which is not supported")
        repeat = {"type": "Upsample", "upsample_param": {"scale": section.integer("stride", 2)}}
        scale = section.number("scale", 1)
        return self.chain(self.name("upsample"), x, *([_times(scale)] if scale != 1 else []), repeat)

    def reorg(self, section: Section, x: str) -> str:
        return self.add(self.name("reorg"), x, type="Reorg", reorg_param={"stride": section.integer("stride", 1)})

    def reorg3d(self, section: Section, x: str) -> str:
        """Space to depth, where a pixel's place in its block is the slow part of the new channel."""
        param = {"stride": section.integer("stride", 1), "order": "PIXEL_UNSHUFFLE"}
        transpose = {"type": "ShuffleChannel", "shuffle_channel_param": {"group": self.shape(x)[1]}}
        return self.chain(self.name("reorg"), x, {"type": "Reorg", "reorg_param": param}, transpose)

    def route(self, section: Section, _: str) -> str:
        parts = self.sources(section, "layers")
        if section.integer("groups", 1) > 1:
            parts = self.slices(section, parts)
        elif len(parts) == 1:
            return self.identity(*parts)
        return parts[0] if len(parts) == 1 else self.add(self.name("concat"), *parts, type="Concat")

    def slices(self, section: Section, sources: list[str]) -> list[str]:
        """The chosen group of channels from each of a route's sources."""
        for source in sources:
            if self.shape(source)[1] % section.integer("groups"):
                section.refuse("groups", f"must divide the {self.shape(source)[1]} channels")
        names = [self.name("slice") + f"/{n}" * (len(sources) > 1) for n in range(len(sources))]
        return [self.group(section, name, source) for name, source in zip(names, sources, strict=True)]

    def shortcut(self, section: Section, x: str) -> str:
        """alpha x + beta y where the two overlap, and x elsewhere."""
        others = self.sources(section, "from")
        alpha, betas = section.number("alpha", 1), [section.number("beta", 1)] * len(others)
        channels = min(self.shape(other)[1] for other in others)
        if alpha != 1 and any(self.shape(other)[2:] < self.shape(x)[2:] for other in others):
            section.refuse("alpha", "is not supported for a shortcut from a smaller map")
        if alpha != 1 and channels < self.shape(x)[1]:
            overlap = self.add(self.name("shortcut") + "/0", x, type="Subarray", subarray_param={"stop": [channels]})
            return self.sum(x, [overlap, *others], [1, alpha - 1, *betas])
        return self.sum(x, others, () if {alpha, *betas} == {1} else [alpha, *betas])

    def scale_channels(self, section: Section, x: str) -> str:
        return self.add(self.name("scale_channels"), *self.sources(section, "from"), x, type="ScaleChannels")

    def sam(self, section: Section, x: str) -> str:
        others = self.sources(section, "from")
        return self.add(self.name("sam"), x, *others, type="Eltwise", eltwise_param={"operation": "PROD"})

    def region(self, section: Section, x: str) -> str:
        param = {
            "anchor": [size for anchor in _anchors(section) for size in anchor],
            "threshold": section.number("thresh", 0.001),
            "softmax": section.flag("softmax"),
            "min_objectness": 0.5 * (section.number("classfix", 0) == -1),
        }
        if not param["softmax"]:
            raise FormatError(f"{section.origin}:{section.line}: [region] is supported only with softmax=1")
        name = self.name("detection_out") if "detection_out" in self.outputs else "detection_out"
        return self._head(section, name, param, 0.4, x)

    def yolo(self, section: Section, x: str) -> str:
        anchors = _anchors(section)
        mask = section.integers("mask", least=0) if "mask" in section else range(len(anchors))
        if max(mask) >= len(anchors):
            section.refuse("mask", f"goes beyond the {len(anchors)} anchors")
        param = {
            "anchor": [size for number in mask for size in anchors[number]],
            "threshold": section.number("thresh", 0.2),
            "scale_x_y": section.number("scale_x_y", 1),
            "new_coords": section.flag("new_coords"),
        }
        return self._head(section, self.name("yolo"), param, section.number("nms_threshold", 0), x, INPUT)

    def _head(self, section: Section, name: str, param: dict[str, Any], overlap: float, x: str, *image: str) -> str:
        x = self.add(self.name("permute"), x, type="Permute", permute_param={"order": [0, 2, 3, 1]})
        param["classes"] = section.integer("classes", 20)
        x = self.add(f"{name}/decoded" if overlap else name, x, *image, type="Region", region_param=param)
        return self.add(name, x, type="RegionNMS", region_param={"nms_threshold": overlap}) if overlap else x

    def sources(self, section: Section, key: str) -> list[str]:
        return [self.earlier(section, key, number) for number in section.integers(key)]

    def group(self, section: Section, name: str, x: str) -> str:
        groups, chosen = section.integer("groups"), section.integer("group_id", 0, least=0)
        size = self.shape(x)[1] // groups
        if not size or chosen >= groups:
            section.refuse("groups", f"must be more than group_id, and at most the {self.shape(x)[1]} channels")
        param = {"start": [chosen * size], "stop": [(chosen + 1) * size]}
        return self.add(name, x, type="Subarray", subarray_param=param)


def differs(section: Section, key: str, value: int | str | None) -> bool:
    """Whether the key is given, and with another value than this."""
    return key in section and (section.number(key) if isinstance(value, int) else section.text(key)) != value


def _kind(section: Section) -> str:
    return _SHORT_NAMES.get(section.name, section.name)


def _pooling_window(section: Section) -> tuple[list[int], list[int], list[int]]:
    """The size, the stride and the pads. `padding` is the sum of both sides."""
    size = section.integer("size", section.integer("stride", 1))
    total = section.integer("padding", size - 1, least=0)
    return [size] * 2, _strides(section), [total // 2] * 2 + [total - total // 2] * 2


def _strides(section: Section) -> list[int]:
    return [section.integer(key, section.integer("stride", 1)) for key in ("stride_y", "stride_x")]


def _anchors(section: Section) -> list[tuple[float, float]]:
    sizes, count = section.numbers("anchors"), section.integer("num", 1)
    if len(sizes) != 2 * count:
        section.refuse("anchors", f"has {len(sizes)} numbers, but num={count} needs {2 * count}")
    return list(zip(sizes[::2], sizes[1::2], strict=True))
