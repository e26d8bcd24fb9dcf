"""Darknet's sections, as layers with the names and the results that OpenCV 4 gives them."""

import struct
from collections.abc import Mapping
from typing import Any, ClassVar

from caffelite.errors import FormatError
from caffelite.formats.darknet.cfg import Section
from caffelite.formats.darknet.translator import INPUT, Handler, Translator

_UNSUPPORTED: dict[str, dict[str, int | str | None]] = {
    "convolutional": {"flipped": 0, "binary": 0, "xnor": 0, "antialiasing": 0, "share_index": None, "coordconv": 0},
    "maxpool": {"maxpool_depth": 0, "antialiasing": 0},
    "region": {"coords": 4, "tree": None, "background": 0},
    "reorg": {"reverse": 0, "flatten": 0, "extra": 0},
    "shortcut": {"weights_type": "none"},
    "softmax": {"groups": 1, "temperature": 1, "tree": None},
    "upsample": {"scale": 1},
}
"""Keys that would change a section's result, with the one value that does not."""


class Darknet(Translator):
    title = "Darknet"
    dtype = "<f4"
    eps = 1e-6  # OpenCV's; the forks of Darknet differ
    activations: ClassVar = {
        "leaky": {"type": "ReLU", "relu_param": {"negative_slope": 0.1}},
        "logistic": {"type": "Sigmoid"},
        "mish": {"type": "Mish"},
        "relu": {"type": "ReLU"},
        "silu": {"type": "Swish"},
        "swish": {"type": "Swish"},
        "tanh": {"type": "TanH"},
    }

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "avgpool": self.avgpool,
            "connected": self.connected,
            "convolutional": self.convolutional,
            "cost": lambda _, x: self.identity(x),
            "crop": self.crop,
            "dropout": lambda _, x: self.identity(x),
            "maxpool": self.maxpool,
            "region": self.region,
            "reorg": self.reorg,
            "route": self.route,
            "sam": self.sam,
            "scale_channels": self.scale_channels,
            "shortcut": self.shortcut,
            "softmax": self.softmax,
            "upsample": self.upsample,
            "yolo": self.yolo,
        }

    def translate(self, section: Section, handler: Handler) -> str:
        for key, harmless in _UNSUPPORTED.get(section.name, {}).items():
            if key in section and (section.number(key) if isinstance(harmless, int) else section.text(key)) != harmless:
                section.refuse(key, "is not supported")
        return super().translate(section, handler)

    def header_size(self, content: bytes) -> int:
        """A version of three numbers, and a count of the images seen that is 8 bytes long since version 0.2."""
        major, minor = struct.unpack("<2i", content[:8]) if len(content) >= 8 else (0, 2)
        if not (0 <= major <= 1000 and 0 <= minor <= 1000):
            raise FormatError(f"not Darknet weights, or transposed ones: the header gives version {major}.{minor}")
        return 20 if major * 10 + minor >= 2 else 16

    def convolutional(self, section: Section, x: str) -> str:
        size, normalized = section.integer("size", 1), section.flag("batch_normalize")
        dilation = section.integer("dilation", 1)
        param = {
            "num_output": section.integer("filters"),
            "kernel_size": [size],
            "stride": _strides(section, 1),
            "pad": [dilation * (size // 2 if section.flag("pad") else section.integer("padding", 0, least=0))],
            "dilation": [dilation],
            "group": section.integer("groups", 1),
            "bias_term": not normalized,
        }
        conv = self.add(self.name("conv"), x, type="Convolution", convolution_param=param)
        if not normalized:
            self.expect(conv, "bias", "weights")
            return conv
        norm = self.batch_norm(conv)
        self.expect(norm, "bias", "weights", "mean", "variance")
        self.expect(conv, "weights")
        return norm

    def connected(self, section: Section, x: str) -> str:
        normalized = section.flag("batch_normalize")
        param = {"num_output": section.integer("output", 1), "bias_term": not normalized}
        product = self.add(self.name("fullyConnected"), x, type="InnerProduct", inner_product_param=param)
        if not normalized:
            self.expect(product, "bias", "weights")
            return product
        norm = self.batch_norm(product)
        self.expect(norm, "bias")
        self.expect(product, "weights")  # Darknet writes them here; OpenCV looks for them where a convolution has them
        self.expect(norm, "weights", "mean", "variance")
        return norm

    def maxpool(self, section: Section, x: str) -> str:
        size = section.integer("size", 2)
        total = section.integer("padding", size - 1, least=0)
        return self.pool(x, "MAX", [size] * 2, _strides(section, 2), [total // 2] * 2 + [total - total // 2] * 2)

    def avgpool(self, section: Section, x: str) -> str:
        if "size" in section:
            section.refuse("size", "means nothing to Darknet, whose average is global. Is the dialect robodnn?")
        return self.add(self.name("avgpool"), x, type="Pooling", pooling_param={"pool": "AVE", "global_pooling": True})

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
        param = {"scale": section.integer("stride", 1)}
        return self.add(self.name("upsample"), x, type="Upsample", upsample_param=param)

    def reorg(self, section: Section, x: str) -> str:
        return self.add(self.name("reorg"), x, type="Reorg", reorg_param={"stride": section.integer("stride", 2)})

    def route(self, section: Section, _: str) -> str:
        parts = self._sources(section, "layers")
        if section.integer("groups", 1) > 1:
            names = [self.name("slice") + f"/{n}" * (len(parts) > 1) for n in range(len(parts))]
            parts = [self._group(section, name, part) for name, part in zip(names, parts, strict=True)]
        elif len(parts) == 1:
            return self.identity(*parts)
        return parts[0] if len(parts) == 1 else self.add(self.name("concat"), *parts, type="Concat")

    def shortcut(self, section: Section, x: str) -> str:
        others = self._sources(section, "from")
        coefficients = [section.number("alpha", 1)] + [section.number("beta", 1)] * len(others)
        return self.sum(x, others, () if set(coefficients) == {1} else coefficients)

    def scale_channels(self, section: Section, x: str) -> str:
        return self.add(self.name("scale_channels"), *self._sources(section, "from"), x, type="ScaleChannels")

    def sam(self, section: Section, x: str) -> str:
        others = self._sources(section, "from")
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
        param["classes"] = section.integer("classes")
        x = self.add(f"{name}/decoded" if overlap else name, x, *image, type="Region", region_param=param)
        return self.add(name, x, type="RegionNMS", region_param={"nms_threshold": overlap}) if overlap else x

    def _sources(self, section: Section, key: str) -> list[str]:
        return [self.earlier(section, key, number) for number in section.integers(key)]

    def _group(self, section: Section, name: str, x: str) -> str:
        groups, chosen = section.integer("groups"), section.integer("group_id", 0, least=0)
        size, rest = divmod(self.shape(x)[1], groups)
        if rest or chosen >= groups:
            section.refuse("groups", f"must divide the {self.shape(x)[1]} channels, and be more than group_id")
        param = {"start": [chosen * size], "stop": [(chosen + 1) * size]}
        return self.add(name, x, type="Subarray", subarray_param=param)


def _strides(section: Section, default: int) -> list[int]:
    return [section.integer(key, section.integer("stride", default)) for key in ("stride_y", "stride_x")]


def _anchors(section: Section) -> list[tuple[float, float]]:
    sizes, count = section.numbers("anchors"), section.integer("num")
    if len(sizes) != 2 * count:
        section.refuse("anchors", f"has {len(sizes)} numbers, but num={count} needs {2 * count}")
    return list(zip(sizes[::2], sizes[1::2], strict=True))
