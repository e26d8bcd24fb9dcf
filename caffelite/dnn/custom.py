"""Layers that users write to cv2.dnn's protocol. A model can name one, but only the program can supply it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from caffelite.dnn.settings import Settings
from caffelite.engine import Array, Blob, Shape
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers import Layer
from caffelite.proto.caffe_pb2 import LayerParameter, PythonParameter


class CustomLayer(Protocol):
    def getMemoryShapes(self, inputs: list[Shape], /) -> Sequence[Sequence[int]]: ...
    def forward(self, inputs: tuple[Array, ...], /) -> Sequence[ArrayLike]: ...


Factory = Callable[[dict[str, Any], tuple[Array, ...]], CustomLayer]

_registered: dict[str, list[Factory]] = {}


def registerLayer(type: str, factory: Factory) -> None:
    """Let `factory(params, blobs)` make the layers of this type, or the Python layers whose class has this name."""
    _registered.setdefault(type, []).append(factory)


def unregisterLayer(type: str) -> None:
    """Undo the last `registerLayer` for this type."""
    del _registered.get(type, [])[-1:]


def name_for(layer: LayerParameter) -> str:
    """The name under which a class is registered for this layer. It is empty if there is none."""
    names = [layer.python_param.layer, layer.type] if layer.type == "Python" else [layer.type]
    return next(filter(_registered.get, names), "")


def delegate(layer: LayerParameter, params: Settings) -> bool:
    """Hand the layer to the class that is registered for it, if there is one."""
    if name := name_for(layer):
        settings = json.dumps([name, params])
        layer.type = "Python"
        layer.python_param.CopyFrom(PythonParameter(module=__name__, layer=Adapter.__name__, param_str=settings))
        return True
    if layer.type == "Python":
        raise DefinitionError(
            f"dnn does not import '{layer.python_param.module}' or any other code that a model names. Supply the layer "
            f"with dnn.registerLayer({layer.python_param.layer!r}, YourClass), or load a model that you trust with "
            "caffelite.Net."
        )
    return False


class Adapter(Layer):
    param_str: str

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        name, params = json.loads(self.param_str)
        params = {key: tuple(values) if len(values) > 1 else values[0] for key, values in params.items()}
        self.custom = _registered[name][-1](params, tuple(blob.data for blob in self.blobs))

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shapes = self.custom.getMemoryShapes([blob.shape for blob in bottom])
        if len(shapes) < len(top):
            raise ShapeError(f"getMemoryShapes gave {len(shapes)} shapes for {len(top)} tops")
        for blob, shape in zip(top, shapes, strict=False):
            blob.reshape(shape)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        results = self.custom.forward(tuple(blob.peek() for blob in bottom))
        if [np.size(result) for result in results[: len(top)]] != [blob.count for blob in top]:
            given, promised = [np.shape(result) for result in results], [blob.shape for blob in top]
            raise ShapeError(f"forward gave shapes {given}, but getMemoryShapes gave {promised}")
        for blob, result in zip(top, results, strict=False):
            blob.assign(np.reshape(result, blob.shape))
