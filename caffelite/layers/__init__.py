"""Caffe's layers. A module in these folders is imported when a net first needs one of the types that it registers."""

from collections.abc import Callable
from typing import Any

from caffelite.layers.base import TEST, TRAIN, Layer, create_layer, layer_type_list
from caffelite.layers.op_layer import Elementwise, Learned, OpLayer
from caffelite.proto.blocks import Block

__all__ = ["TEST", "TRAIN", "Block", "Elementwise", "Layer", "Learned", "OpLayer", "create_layer", "layer_type_list"]


def __getattr__(name: str) -> Callable[..., Any]:
    """pycaffe's `layers` is NetSpec's factory, so `layers.Convolution(...)` is too. Export no type's name from here."""
    if not name[:1].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from caffelite import net_spec

    return net_spec.layers.__getattr__(name)
