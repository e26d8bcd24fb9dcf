"""Caffe's layers. Every module in these folders is imported, and its classes register their types."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from caffelite import net_spec
from caffelite.layers.base import TEST, TRAIN, Layer, create_layer, layer_type_list
from caffelite.layers.op_layer import Elementwise, Learned, OpLayer

__all__ = ["TEST", "TRAIN", "Elementwise", "Layer", "Learned", "OpLayer", "create_layer", "layer_type_list"]


def __getattr__(name: str) -> Callable[..., Any]:
    """pycaffe's `layers` is NetSpec's factory, so `layers.Convolution(...)` is too. Export no type's name from here."""
    if not name[:1].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return net_spec.layers.__getattr__(name)


for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
