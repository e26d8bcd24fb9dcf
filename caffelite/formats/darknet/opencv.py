"""Darknet's files as OpenCV 4 reads them, with other defaults, fewer keys and a laxer syntax."""

import re
from collections.abc import Mapping, Sequence
from math import prod

from caffelite.errors import ShapeError, warn
from caffelite.formats.darknet.cfg import Entry, Section
from caffelite.formats.darknet.darknet import UNSUPPORTED_KEYS, Darknet, differs
from caffelite.formats.darknet.translator import Translator

_SECTIONS = {
    *("net", "avgpool", "connected", "convolutional", "cost", "crop", "dropout", "maxpool", "region", "reorg"),
    *("route", "sam", "scale_channels", "shortcut", "softmax", "upsample", "yolo"),
}
ACTIVATIONS = "leaky", "linear", "logistic", "mish", "relu", "silu", "swish", "tanh"
_DEFAULTS = {"maxpool": {"size": 2, "stride": 2}, "reorg": {"stride": 2}, "upsample": {"stride": 1}}
"""Those that are not Darknet's."""
_IGNORED: dict[str, Mapping[str, int | str | None]] = {
    "connected": UNSUPPORTED_KEYS["connected"],
    "convolutional": {key: harmless for key, harmless in UNSUPPORTED_KEYS["convolutional"].items() if key != "flipped"}
    | {"cbn": 0, "dilation": 1, "share_index": None, "stride_x": None, "stride_y": None},
    "maxpool": {**UNSUPPORTED_KEYS["maxpool"], "stride_x": None, "stride_y": None},
    "region": {"background": 0},
    "reorg": UNSUPPORTED_KEYS["reorg"],
    "shortcut": UNSUPPORTED_KEYS["shortcut"],
    "softmax": {"temperature": 1, "tree": None},
    "upsample": {"scale": 1},
}
"""Keys that Darknet heeds and OpenCV does not, with the value at which the two agree."""
_LISTS = "anchors", "layers", "mask"
_REALS = "alpha", "anchors", "beta", "nms_threshold", "scale", "scale_x_y", "temperature", "thresh"
_INTEGER = re.compile(r"[-+]?\d+")
_REAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_ROUND_SIZE = 512
"""A size that the strides of any usual net divide."""


def only_ascii(content: bytes) -> bytes:
    """OpenCV skips all other bytes, and so reads UTF-16 too."""
    return re.sub(rb"[^\t\r\n -~]", b"", content)


def suits_opencv(sections: Sequence[Section]) -> bool:
    """Whether OpenCV knows all the sections and activations, and finds the keys for which it has no default."""
    for section in sections:
        keys = {_split(entry)[0] for entry in section.lines}
        if section.name not in _SECTIONS or section.text("activation", "linear") not in ACTIVATIONS:
            return False
        if section.name == "convolutional" and not keys >= {"filters", "size"}:
            return False
    return True


def _split(entry: Entry) -> tuple[str, str]:
    """The key and the value as OpenCV sees them: blank space does not count, but case and comments do."""
    key, _, value = "".join(entry.written.split()).partition("=")
    return key, value


class LaxSection(Section):
    """A section in which a key's last value counts. It warns wherever that, or other laxness, may change the result."""

    def __init__(self, section: Section) -> None:
        super().__init__(section.name, section.origin, section.line, [entry for entry in section.lines if entry.key])
        for key, value in _DEFAULTS.get(self.name, {}).items():
            self.entries[key] = Entry(key, str(value), self.line, f"{key}={value}")
        for entry in self.lines:
            if _split(entry)[0] == entry.key:
                self.entries[entry.key] = entry
            else:
                warn(f"{self.origin}:{entry.line}: [{self.name}] ignores a key that is not in lower case, like OpenCV")
        for key, harmless in _IGNORED.get(self.name, {}).items():
            if differs(self, key, harmless):
                warn(f"{self.cite(key)} is ignored, as it is by OpenCV. Darknet gives another result.")
            self.entries.pop(key, None)

    def words(self, key: str) -> list[str]:
        """A number is read as far as it goes, and anything else is 0."""
        meant = super().words(key)
        parts = _split(self.entries[key])[1].removesuffix(",").split(",")
        found = [(_REAL if key in _REALS else _INTEGER).match(part) for part in (parts if key in _LISTS else parts[:1])]
        words = [number[0].lower() if number else "0" for number in found]
        if words != meant:
            warn(f"{self.cite(key)} is read as {','.join(words)}, as it is by OpenCV")
        return words

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.number(key, default)
        return value == 1 if key == "batch_normalize" else value != 0


class OpenCV(Darknet):
    """Where OpenCV cannot run a net at all, as with a shortcut between sizes, Darknet's meaning stands."""

    def __init__(self, sections: Sequence[Section]) -> None:
        """[net] may stand anywhere, or nowhere. Its size need not suit the net, since the input sets the real one."""
        lines = [entry for section in sections if section.is_net for entry in section.lines]
        net = LaxSection(Section("net", sections[0].origin, sections[0].line, lines))
        layers = [LaxSection(section) for section in sections if not section.is_net]
        try:
            super().__init__([net, *layers])
        except ShapeError as error:
            if any(section.name in ("connected", "crop") for section in layers):  # these depend on the size
                raise
            for key in "height", "width":
                net.entries[key] = Entry(key, str(_ROUND_SIZE), net.line, f"{key}={_ROUND_SIZE}")
            net.lines.clear()
            try:
                super().__init__([net, *layers])
            except ShapeError:
                raise error from None
            warn(f"{net.origin}: the size in [net] does not suit the layers, and is taken to be {_ROUND_SIZE}")

    def activate(self, section: Section, x: str, default: str = "linear") -> str:
        """Any section may have an activation."""
        return Translator.activate(self, section, x)

    def expect_normalized(self, product: str, norm: str) -> None:
        warn(f"The weights of '{product}' are read in OpenCV's order, which is not the one that Darknet writes.")
        self.expect(norm, "bias", "weights", "mean", "variance")
        self.expect(product, "weights")

    def report_spare_weights(self, message: str) -> None:
        warn(f"The weights file is {message}. The rest is ignored, as it is by OpenCV.")

    def softmax(self, section: Section, x: str) -> str:
        """Over the channels of each pixel."""
        return super().softmax(section, x) if differs(section, "groups", 1) else Translator.softmax(self, section, x)

    def slices(self, section: Section, sources: list[str]) -> list[str]:
        """Each of several slices takes a number. Channels that do not fill a group are left out."""
        parts = []
        for source in sources:
            parts.append(self.group(section, self.name("slice"), source))
            self.number += len(sources) > 1
        return parts

    def shortcut(self, section: Section, x: str) -> str:
        """All of x is multiplied by alpha. A beta of 0 stands for 1."""
        coefficients = section.number("alpha", 1), section.number("beta", 0) or 1
        return self.sum(x, self.sources(section, "from"), () if coefficients == (1, 1) else coefficients)

    def sam(self, section: Section, x: str) -> str:
        """A map of one pixel multiplies all pixels of the other."""
        gate, full = sorted([x, *self.sources(section, "from")], key=lambda name: prod(self.shape(name)))
        if self.shape(gate) == self.shape(full):
            return super().sam(section, x)
        return self.add(self.name("sam"), full, gate, type="ScaleChannels")
