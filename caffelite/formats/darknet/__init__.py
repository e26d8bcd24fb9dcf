"""Nets from Darknet, and from RoboDNN's variant of its format."""

from caffelite.errors import DefinitionError, blaming
from caffelite.files import StrPath, read_bytes
from caffelite.formats.darknet.cfg import read_cfg
from caffelite.formats.darknet.darknet import Darknet
from caffelite.formats.darknet.opencv import OpenCV, only_ascii, suits_opencv
from caffelite.formats.darknet.robodnn import RoboDNN, is_robodnn
from caffelite.formats.darknet.translator import Translator
from caffelite.net import Net
from caffelite.net.precision import Scales
from caffelite.net.scales_file import default_scales
from caffelite.proto.caffe_pb2 import NetParameter

DIALECTS = {"darknet": Darknet, "opencv": OpenCV, "robodnn": RoboDNN}


def translate_darknet(
    cfg: StrPath | bytes, weights: StrPath | bytes | None, dialect: str = "darknet", *, squeeze: bool = True
) -> NetParameter:
    """The net with its weights inside it, from the files' paths or their contents. Each top has its layer's name.

    A cfg that only RoboDNN could read is taken in that dialect, whichever is asked for. The dialect "opencv" gives way
    to "darknet" for a cfg with sections or activations that OpenCV lacks. With `squeeze`, a YOLO head has no batch axis
    for a single image, as in OpenCV.
    """
    if dialect not in DIALECTS:
        raise DefinitionError(f"the dialect must be 'darknet', 'opencv' or 'robodnn', not {dialect!r}")
    translator = _translate(*_read(cfg, "<cfg>"), dialect)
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


def _translate(content: bytes, origin: str, dialect: str) -> Translator:
    sections = read_cfg(only_ascii(content) if dialect == "opencv" else content, origin)
    if is_robodnn(sections):
        dialect = "robodnn"
    elif dialect == "opencv" and not suits_opencv(sections):
        dialect = "darknet"
    return DIALECTS[dialect](sections)


def _read(source: StrPath | bytes, nickname: str) -> tuple[bytes, str]:
    return (source, nickname) if isinstance(source, bytes) else (read_bytes(source), str(source))
