"""Caffe's layers. Every module in these folders is imported, and its classes register their types."""

import importlib
import pkgutil

from caffelite.layers.base import TEST, TRAIN, Layer, create_layer, layer_type_list
from caffelite.layers.op_layer import Elementwise, Learned, OpLayer

__all__ = ["TEST", "TRAIN", "Elementwise", "Layer", "Learned", "OpLayer", "create_layer", "layer_type_list"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
