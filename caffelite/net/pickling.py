"""A net as plain values, from which another process can build it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from caffelite.engine import Array, Shape
from caffelite.layers import Layer
from caffelite.layers.extensible import Extensible
from caffelite.net.weights import blob_shapes
from caffelite.net.wiring import Wiring
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import NetState


class Pickled(NamedTuple):
    definition: NetDefinition
    state: NetState
    input_shapes: list[Shape]
    weights: list[Array]
    layer_states: list[list[int]]
    blob_shapes: Sequence[Sequence[Shape]] = ()

    @classmethod
    def of(cls, wiring: Wiring) -> Pickled:
        shapes = [wiring.blobs[name].shape for name in wiring.inputs]
        weights = [parameter.blob.peek() for parameter in wiring.parameters]
        states = [layer.save_state() for layer in wiring.layers]
        return cls(wiring.definition, wiring.state, shapes, weights, states, blob_shapes(wiring.layers))

    def restore(self, wiring: Wiring) -> None:
        wiring.extend(dict(zip(wiring.layers, self.blob_shapes or map(_assumed_shapes, wiring.layers), strict=True)))
        for name, shape in zip(wiring.inputs, self.input_shapes, strict=True):
            wiring.blobs[name].shape = shape
        for parameter, values in zip(wiring.parameters, self.weights, strict=True):
            parameter.blob.reshape(values.shape)
            parameter.blob.assign(values)
        for site, state in zip(wiring.sites, self.layer_states, strict=True):
            if state:
                site.layer.load_state(state)
            site.reshape()


def _assumed_shapes(layer: Layer) -> list[Shape]:
    """A pickle of version 0.1.0 lists no shapes. It has SSD's scalar for each Normalize that is bare."""
    return layer.shapes_for([()]) if isinstance(layer, Extensible) else []
