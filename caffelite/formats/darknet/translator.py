"""What both dialects do: grow a NetParameter section by section, and fill it from a file of bare numbers."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Blob, Shape
from caffelite.errors import FormatError, WeightsError, blaming, did_you_mean
from caffelite.formats.darknet.cfg import Section
from caffelite.layers import OpLayer, create_layer
from caffelite.proto import encode_blob
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

INPUT = "data"
Handler = Callable[[Section, str], str]
"""Adds a section's layers after the named blob, and returns the last of their tops."""


class Translator:
    """A dialect has a handler for each kind of section. Every layer has one top, of its own name."""

    title: ClassVar[str]
    dtype: ClassVar[str]
    eps: ClassVar[float]
    activations: ClassVar[Mapping[str, Sequence[Mapping[str, Any]]]]
    """The fields of each activation's layers."""
    unsupported: ClassVar[Container[str]] = ()
    """The dialect's sections and activations that have no translation."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.net = NetParameter()
        self.outputs: list[str] = []
        """The top of each section so far."""
        self.number = 0
        """What the names of the present section's layers end in."""
        self._tops: dict[str, Blob] = {}
        self._parameters: dict[str, list[Shape]] = {}
        self.stored: list[tuple[str, str, Shape]] = []
        """What the weights file holds, in its order: for each array its layer, its role and its shape."""
        self.shared: dict[str, str] = {}
        """For a layer that has another's weights, that other layer."""
        self._section = sections[0]
        if not sections[0].is_net:
            raise FormatError(f"{sections[0].origin}:{sections[0].line}: a cfg must begin with a [net] section")
        self.start = self.begin(sections[0])
        handlers = self.handlers()
        for section in sections[1:]:
            if section.name in self.unsupported or section.is_net:
                what = "is given a second time" if section.is_net else f"of {self.title} is not supported"
                raise FormatError(f"{section.origin}:{section.line}: the section [{section.name}] {what}")
            if section.name not in handlers:
                raise FormatError(
                    f"{section.origin}:{section.line}: unknown section [{section.name}] "
                    f"in the {self.title} dialect.{did_you_mean(section.name, handlers)}"
                )
            self._section = section
            self.outputs.append(self.translate(section, handlers[section.name]))
            self.number += 1
        for section in sections:
            section.review()

    def handlers(self) -> Mapping[str, Handler]:
        raise NotImplementedError

    def begin(self, net: Section) -> str:
        """Add the input, and return the blob that the first section reads."""
        shape = 1, net.integer("channels", 3), net.integer("height", 416), net.integer("width", 416)
        return self.add(INPUT, type="Input", input_param={"shape": [{"dim": shape}]})

    def translate(self, section: Section, handler: Handler) -> str:
        return self.activate(section, handler(section, self.outputs[-1] if self.outputs else self.start))

    def header_size(self, content: bytes) -> int:
        return 0

    def name(self, stem: str) -> str:
        return f"{stem}_{self.number}"

    def shape(self, name: str) -> Shape:
        return self._tops[name].shape

    def add(self, name: str, *bottoms: str, **fields: Any) -> str:
        """Append a layer. Setting it up finds its shapes, and any mistake while the section's line is at hand."""
        with blaming(f"{self._section.origin}:{self._section.line}: [{self._section.name}]"):
            try:
                param = LayerParameter(name=name, bottom=bottoms, top=[name], **fields)
            except ValueError as error:  # a product of settings that no field holds
                raise FormatError(f"its sizes are too large: {error}") from None
            self.net.layer.append(param)
            layer, self._tops[name] = create_layer(param), Blob()
            blobs = [self._tops[bottom] for bottom in bottoms], [self._tops[name]]
            layer.setup(*blobs)
            if not isinstance(layer, OpLayer):  # whose setup has done it
                layer.reshape(*blobs)
        self._parameters[name] = [blob.shape for blob in layer.blobs]
        return name

    def activate(self, section: Section, x: str, default: str = "linear") -> str:
        kind = section.text("activation", default)
        if kind == "linear":
            return x
        if kind in self.unsupported:
            section.refuse("activation", "is not supported")
        if kind not in self.activations:
            section.refuse("activation", f"is unknown.{did_you_mean(kind, [*self.activations, 'linear'])}")
        return self.chain(f"{kind}_{self.number + 1}", x, *self.activations[kind])  # OpenCV counts so

    def chain(self, name: str, x: str, *layers: Mapping[str, Any]) -> str:
        """Append layers of which each reads the one before. The last has the name, and the others a number after it."""
        for number, fields in enumerate(layers[:-1]):
            x = self.add(f"{name}/{number}", x, **fields)
        return self.add(name, x, **layers[-1])

    def earlier(self, section: Section, key: str, number: int) -> str:
        """The top of the section with this number, which counts back from the present one if it is negative."""
        if not -len(self.outputs) - 1 <= number < len(self.outputs):
            section.refuse(key, f"must name an earlier layer, and this is layer {len(self.outputs)}")
        return self.outputs[number] if number >= 0 else [self.start, *self.outputs][number]

    def batch_norm(self, x: str) -> str:
        """A Scale layer, into which `load` folds the statistics."""
        return self.add(self.name("bn"), x, type="Scale", scale_param={"bias_term": True})

    def pool(
        self, x: str, method: str, size: Sequence[int], stride: Sequence[int], pads: Sequence[int], suffix: str = ""
    ) -> str:
        """`pads` are at the top, left, bottom and right. The spelling is BVLC's wherever that is equal at all sizes."""
        before, after = list(pads[:2]), list(pads[2:])
        param = {"pool": method, **_both_ways("kernel", "kernel_size", size), **_both_ways("stride", "stride", stride)}
        rounds_up = after == [pad + step - 1 for pad, step in zip(before, stride, strict=True)]
        if not rounds_up or (method == "AVE" and before != after):  # an average counts the pad
            param["round_mode"] = "FLOOR"
        if before != after and "round_mode" in param:
            param |= zip(("pad_t", "pad_l", "pad_b", "pad_r"), pads, strict=True)
        elif any(before):
            param |= _both_ways("pad", "pad", before)
        return self.add(self.name("pool") + suffix, x, type="Pooling", pooling_param=param)

    def sum(self, x: str, others: Sequence[str], coefficients: Sequence[float] = ()) -> str:
        kind = "Eltwise" if all(self.shape(other) == self.shape(x) for other in others) else "Shortcut"
        param = {"coeff": coefficients} if coefficients else None
        return self.add(self.name("shortcut"), x, *others, type=kind, eltwise_param=param)

    def identity(self, x: str) -> str:
        return self.add(self.name("identity"), x, type="Split")

    def softmax(self, section: Section, x: str) -> str:
        return self.add(self.name("softmax"), x, type="Softmax")

    def parameters(self, layer: str) -> list[Shape]:
        return self._parameters[layer]

    def expect(self, layer: str, *roles: str) -> None:
        """Note that the weights file goes on with these arrays of the layer."""
        self.stored += [(layer, role, self._parameters[layer][role != "weights"]) for role in roles]

    def load(self, content: bytes) -> None:
        """Put a weights file's values into the net's layers."""
        counts = [prod(shape) for _, _, shape in self.stored]
        header, width = self.header_size(content), np.dtype(self.dtype).itemsize
        if len(content) != (needed := header + sum(counts) * width):
            misfit = (
                f"too {'short' if len(content) < needed else 'long'} for its cfg: it has {len(content):,} bytes, but "
                f"{self.title}'s format needs {needed:,} ({header} of header and {sum(counts):,} values of {width})"
            )
            if len(content) < needed:
                raise WeightsError(misfit)
            self.report_spare_weights(misfit)
        parts = np.split(np.frombuffer(content, self.dtype, sum(counts), header), np.cumsum(counts, dtype=int))
        arrays: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for (name, role, shape), part in zip(self.stored, parts, strict=False):
            arrays[name][role] = part.reshape(shape)
        for layer in self.net.layer:
            for array in self._blobs(layer.name, arrays[self.shared.get(layer.name, layer.name)]):
                encode_blob(array, into=layer.blobs.add())

    def report_spare_weights(self, message: str) -> None:
        """A file that is too long is most often that of another net."""
        raise WeightsError(message)

    def _blobs(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        if "variance" not in arrays:
            return [arrays[role] for role in ("weights", "bias") if role in arrays]
        variance = arrays["variance"].astype(float) + self.eps
        if not (variance > 0).all():
            raise WeightsError(f"'{name}' has a variance of {variance.min():g}: the file is damaged, or another net's")
        scale = arrays.get("weights", 1) / np.sqrt(variance)
        return [scale, arrays.get("bias", 0) - arrays["mean"] * scale]


def _both_ways(stem: str, field: str, lengths: Sequence[int]) -> dict[str, Any]:
    """A pooling's setting: once if it is the same down and across."""
    down, across = lengths
    return {field: down} if down == across else {f"{stem}_h": down, f"{stem}_w": across}
