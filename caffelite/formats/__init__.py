"""Other frameworks' model files."""

from importlib.util import find_spec

from caffelite.errors import CaffeError
from caffelite.files import StrPath, write_bytes
from caffelite.formats.darknet import read_darknet, translate_darknet
from caffelite.net import Net

__all__ = ["export_onnx", "read_darknet", "translate_darknet"]


def export_onnx(net: Net, path: StrPath) -> None:
    """Write the net's forward pass in standard ONNX operators, with its present weights and input shapes."""
    if find_spec("onnx") is None:
        raise CaffeError("ONNX export needs the onnx package: pip install 'caffelite[onnx]'")
    from caffelite.formats.onnx.model import to_model

    write_bytes(path, to_model(net).SerializeToString())
