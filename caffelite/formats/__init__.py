"""Other frameworks' model files."""

from caffelite.formats.darknet import read_darknet, translate_darknet
from caffelite.formats.onnx.export import export_onnx

__all__ = ["export_onnx", "read_darknet", "translate_darknet"]
