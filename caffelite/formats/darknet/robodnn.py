"""RoboDNN's sections. They look like Darknet's, but have other defaults, padding rules and weights."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np

from caffelite.errors import ShapeError
from caffelite.formats.darknet.cfg import Section
from caffelite.formats.darknet.translator import Handler, Translator
from caffelite.proto import encode_blob

_OWN_SECTIONS = {"transposedconv", "linear", "fc", "concat"}
_OWN_KEYS = {"hasbias", "outpad", "affine", "oned", "downscale"}
_DARKNET_KEYS = {"batch_normalize", "layers", "anchors", "groups", "padding", "output"}


def is_robodnn(sections: Sequence[Section]) -> bool:
    """Whether the cfg says something that only RoboDNN understands, and nothing that only Darknet does."""
    keys = {key for section in sections for key in section.entries}
    signs = (
        section.name in _OWN_SECTIONS
        or (section.name == "route" and "from" in section)
        or any(entry.text.startswith("(") for entry in section.entries.values())
        for section in sections
    )
    return not keys & _DARKNET_KEYS and (bool(keys & _OWN_KEYS) or any(signs))


class RoboDNN(Translator):
    title = "RoboDNN"
    dtype = "<f8"
    eps = 1e-5
    activations: ClassVar = {
        "leaky": [{"type": "ReLU", "relu_param": {"negative_slope": 0.1}}],
        "relu": [{"type": "ReLU"}],
        "sigmoid": [{"type": "Sigmoid"}],  # as in training; RoboDNN itself has the sign of x wrong
        "tanh": [{"type": "TanH"}],
    }

    def __init__(self, sections: Sequence[Section]) -> None:
        self._routes: dict[str, str] = {}
        super().__init__(sections)

    def handlers(self) -> Mapping[str, Handler]:
        return {
            "avgpool": self.pooling,
            "batchnorm": self.batchnorm,
            "concat": self.concat,
            "connected": self.linear,
            "convolutional": self.convolutional,
            "fc": self.linear,
            "linear": self.linear,
            "maxpool": self.pooling,
            "reorg": self.reorg,
            "route": self.route,
            "shortcut": self.shortcut,
            "softmax": self.softmax,
            "transposedconv": self.transposedconv,
        }

    def begin(self, net: Section) -> str:
        """Pixels run from 0 to 255, but `mean` and `std` are on a scale of 0 to 1."""
        x = super().begin(net)
        if "mean" not in net and "std" not in net:
            return x
        channels = self.shape(x)[1]
        mean, std = (np.array(net.numbers(key)[:channels]) for key in ("mean", "std"))
        if len(mean) != channels:
            net.refuse("mean", f"must have a number for each of the {channels} channels")
        if len(std) != channels or not std.all():
            net.refuse("std", f"must have a number other than 0 for each of the {channels} channels")
        blobs = [encode_blob(1 / (255 * std)), encode_blob(-mean / std)]
        return self.add("normalize", x, type="Scale", scale_param={"bias_term": True}, blobs=blobs)

    def translate(self, section: Section, handler: Handler) -> str:
        x = self.earlier(section, "input", section.integer("input", -1, least=-len(self.outputs) - 1))
        y = self.activate(section, handler(section, x))
        if section.name in ("batchnorm", "shortcut"):  # they work in place, so whoever reads x later finds y
            self.outputs[:] = [y if self._memory(name) == self._memory(x) else name for name in self.outputs]
        return y

    def convolutional(self, section: Section, x: str) -> str:
        param = _window(section) | {"dilation": section.pair("dilation", 1)}
        return self._weighted(section, "conv", x, "Convolution", "convolution_param", param)

    def transposedconv(self, section: Section, x: str) -> str:
        param = _window(section) | {"output_pad": section.pair("outpad", 0, least=0)}
        return self._weighted(section, "deconv", x, "Deconvolution", "convolution_param", param)

    def linear(self, section: Section, x: str) -> str:
        if prod(space := self.shape(x)[2:]) != 1:
            raise ShapeError(f"{section.origin}:{section.line}: [{section.name}] needs an input of 1 x 1, not {space}")
        return self._weighted(section, "fullyConnected", x, "InnerProduct", "inner_product_param", {})

    def batchnorm(self, section: Section, x: str) -> str:
        norm = self.batch_norm(x)
        self.expect(norm, *["weights", "bias"] * section.flag("affine", default=True), "mean", "variance")
        return norm

    def pooling(self, section: Section, x: str) -> str:
        """There are size // stride windows, so the input is padded or cut at its far end to give just as many."""
        size, stride = section.pair("size", 3), section.pair("stride", 1)
        extra = np.subtract(size, stride)
        if extra.min() < 0:
            x = self.add(self.name("trim"), x, type="Subarray", subarray_param={"axis": 2, "stop": extra.clip(max=0)})
        return self.pool(x, "MAX" if section.name == "maxpool" else "AVE", size, stride, [0, 0, *extra.clip(min=0)])

    def reorg(self, section: Section, x: str) -> str:
        order = "PIXEL_UNSHUFFLE" if section.flag("reverse", default=True) else "PIXEL_SHUFFLE"
        param = {"stride": section.integer("stride", 1), "order": order}
        return self.add(self.name("reorg"), x, type="Reorg", reorg_param=param)

    def route(self, section: Section, _: str) -> str:
        y = self.identity(source := self._source(section))
        self._routes[y] = source
        return y

    def concat(self, section: Section, x: str) -> str:
        parts = [self._source(section), x]
        if section.flag("oned"):
            parts = [self.add(f"{self.name('flatten')}/{n}", part, type="Flatten") for n, part in enumerate(parts)]
        return self.add(self.name("concat"), *parts, type="Concat")

    def shortcut(self, section: Section, x: str) -> str:
        return self.sum(x, [self._source(section)])

    def _source(self, section: Section) -> str:
        return self.earlier(section, "from", section.integer("from", 0, least=-len(self.outputs) - 1))

    def _memory(self, name: str) -> str:
        """The blob whose memory this one would have in RoboDNN, where a route passes on its source's."""
        while name in self._routes:
            name = self._routes[name]
        return name

    def _weighted(self, section: Section, stem: str, x: str, kind: str, field: str, param: dict[str, Any]) -> str:
        biased = section.flag("hasbias", default=True)
        param |= {"num_output": section.integer("filters", 1), "bias_term": biased}
        y = self.add(self.name(stem), x, type=kind, **{field: param})
        self.expect(y, "weights", *["bias"] * biased)
        return y


def _window(section: Section) -> dict[str, Any]:
    return {
        "kernel_size": section.pair("size", 3),
        "stride": section.pair("stride", 1),
        "pad": section.pair("pad", 0, least=0),
    }
