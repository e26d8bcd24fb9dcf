"""Importing a model: translate it, check the net, and only then write it."""

from collections.abc import Mapping, Sequence

from caffelite.errors import blaming
from caffelite.extras import require
from caffelite.files import StrPath, as_path
from caffelite.proto.caffe_pb2 import NetParameter


def translate_onnx(path: StrPath, shapes: Mapping[str, Sequence[int]] | Sequence[int] | None = None) -> NetParameter:
    """The net with its weights inside it."""
    require("onnx", "onnx")
    from caffelite.formats.onnx_import.reading import input_shapes, read_model
    from caffelite.formats.onnx_import.translation import translate

    with blaming(str(path)):
        model = read_model(path)
        return translate(model, input_shapes(model, shapes), as_path(path).stem)
