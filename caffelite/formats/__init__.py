"""Other frameworks' model files."""

from caffelite.formats.darknet import read_darknet, translate_darknet
from caffelite.formats.onnx.export import export_onnx
from caffelite.formats.onnx_import.importing import import_onnx, translate_onnx

__all__ = ["export_onnx", "import_onnx", "read_darknet", "translate_darknet", "translate_onnx"]
