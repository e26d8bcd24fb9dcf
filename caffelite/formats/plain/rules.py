"""The registry of rewrites, and what they know of a layer."""

from collections.abc import Callable
from copy import deepcopy
from typing import TypeVar

from caffelite.engine import Array
from caffelite.layers import Layer
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

Rule = Callable[..., str | list[str] | None]
"""Takes the builder, the layer and its bottoms. Returns its tops, or None if the layer may stay as it is."""

R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*types: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(types, function))
        return function

    return register


def definition_of(layer: Layer) -> LayerParameter:
    """A copy that a rule may change."""
    return deepcopy(layer.layer_param)


def weights_of(layer: Layer) -> list[Array]:
    return [blob.peek() for blob in layer.blobs]


def evaluate(definition: LayerParameter, *inputs: Array) -> Array:
    """The top of a layer without weights."""
    names = [f"x{number}" for number in range(len(inputs))]
    net = NetParameter()
    for name, x in zip(names, inputs, strict=True):
        net.layer.add(name=name, type="Input", top=[name], input_param={"shape": [{"dim": x.shape}]})
    net.layer.append(definition)
    net.layer[-1].bottom[:], net.layer[-1].top[:] = names, ["y"]
    return Net(net).forward(None, None, None, **dict(zip(names, inputs, strict=True)))["y"]
