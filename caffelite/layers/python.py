"""pycaffe's Python layer: a class that the definition names by its module."""

import importlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from caffelite.encoding import to_native
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.layers.base import Layer
from caffelite.proto import caffe_pb2
from caffelite.proto.caffe_pb2 import LayerParameter, PythonParameter


class Phase(IntEnum):
    """A number to BVLC's Python layers, and a name to those of py-faster-rcnn, which ask for `str(self.phase)`."""

    TRAIN = caffe_pb2.TRAIN
    TEST = caffe_pb2.TEST

    def __str__(self) -> str:
        return self.name


class Python(Layer, type="Python"):
    """Stands between the net and the user's object, which may therefore use any attribute's name for its own ends."""

    param: PythonParameter

    def __init__(self, param: LayerParameter | str = "") -> None:
        super().__init__(param)
        self.instance: Any = _find_class(self.param.module, self.param.layer)(self.layer_param)
        text = to_native(self.param.param_str)  # py-faster-rcnn's Caffe calls it param_str_
        vars(self.instance).update(blobs=self.blobs, param_str=text, param_str_=text, phase=Phase(self.phase))
        if not self.instance.type:
            vars(self.instance)["type"] = self.type

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.instance.setup(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.instance.reshape(bottom, top)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.instance.forward(bottom, top)

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        self.instance.backward(top, propagate_down, bottom)


def as_shown(layer: Layer) -> Layer:
    """What stands for a layer in `net.layers`."""
    return layer.instance if isinstance(layer, Python) else layer


def _find_class(module_name: str, name: str) -> type[Layer]:
    if not module_name or module_name.startswith(".") or not name:
        raise DefinitionError("python_param must give the full name of a module, and a class in it as its layer")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # the module is there, and lacks one of its own imports
            raise
        advice = "Leave out '.py'." if module_name.endswith(".py") else "Add its folder to PYTHONPATH or sys.path."
        raise DefinitionError(f"No module named '{module_name}'. {advice}") from None
    if not hasattr(module, name):
        raise DefinitionError(f"{module!r} has no class '{name}'.{did_you_mean(name, vars(module))}")
    found = getattr(module, name)
    if not (isinstance(found, type) and issubclass(found, Layer)):
        raise DefinitionError(f"{module_name}.{name} is not a subclass of caffe.Layer")
    return found
