"""Nets from Darknet, and from RoboDNN's variant of its format."""

from caffelite.errors import DefinitionError, blaming
from caffelite.files import StrPath, read_bytes
from caffelite.formats.darknet.cfg import read_cfg
from caffelite.formats.darknet.darknet import Darknet
from caffelite.formats.darknet.robodnn import RoboDNN, is_robodnn
from caffelite.net import Net
from caffelite.net.precision import Scales
from caffelite.net.scales_file import default_scales
from caffelite.proto.caffe_pb2 import NetParameter

DIALECTS = {"darknet": Darknet, "robodnn": RoboDNN}


def translate_darknet(
    cfg: StrPath | bytes, weights: StrPath | bytes | None, dialect: str = "darknet", *, squeeze: bool = True
) -> NetParameter:
    """The net with its weights inside it, from the files' paths or their contents. Each top has its layer's name.

    A cfg that only RoboDNN could read is taken in that dialect, whichever is asked for. With `squeeze`, a YOLO head
    has no batch axis for a single image, as in OpenCV.
    """
    if dialect not in DIALECTS:
        raise DefinitionError(f"the dialect must be {' or '.join(map(repr, DIALECTS))}, not {dialect!r}")
    sections = read_cfg(*_read(cfg, "<cfg>"))
    translator = (RoboDNN if is_robodnn(sections) else DIALECTS[dialect])(sections)
    for section in sections:
        section.warn_of_typos()
    if weights is not None:
        content, origin = _read(weights, "<weights>")
        with blaming(origin):
            translator.load(content)
    for layer in translator.net.layer:
        if squeeze and layer.type == "Region":
            layer.region_param.squeeze = True
    return translator.net


def read_darknet(
    cfg: StrPath | bytes,
    weights: StrPath | bytes | None,
    dialect: str = "darknet",
    *,
    precision: str = "f32",
    scales: Scales | StrPath | None = None,
) -> Net:
    """A net to test with, as `translate_darknet` defines it. Its input is "data", and every blob has a batch axis."""
    definition = translate_darknet(cfg, weights, dialect, squeeze=False)
    return Net(definition, precision=precision, scales=scales or default_scales(precision, weights))


def _read(source: StrPath | bytes, nickname: str) -> tuple[bytes, str]:
    return (source, nickname) if isinstance(source, bytes) else (read_bytes(source), str(source))
