"""Writing the plain net layer by layer."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

from numpy.typing import ArrayLike

from caffelite.engine import Blob, Shape
from caffelite.layers import create_layer
from caffelite.proto import encode_blob
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter


class NoRewrite(Exception):
    """A rule cannot rewrite this layer. The message names the setting that is in the way."""


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def fresh(self, wish: str) -> str:
        name = next(name for name in chain([wish], (f"{wish}_{n}" for n in count(2))) if name not in self._taken)
        self._taken.add(name)
        return name


class Builder:
    """A net in which each top has a new name. Rules pass those names around, as the values of an expression."""

    def __init__(self, name: str, layer_names: Iterable[str], blob_names: Iterable[str]) -> None:
        self.net = NetParameter(name=name or None)
        self.shapes: dict[str, Shape] = {}
        self.origin = ""
        """The name of the layer that is being rewritten. New layers are named after it."""
        self.wanted: list[Shape] = []
        """The shapes of that layer's tops."""
        self._layer_names, self._blob_names = Names(layer_names), Names(blob_names)

    def add(self, type: str, *bottoms: str, weights: Sequence[ArrayLike] = (), **settings: Any) -> str:
        """Append a new layer, and return its top. The settings are those of its type's block."""
        return self.add_many(1, type, *bottoms, weights=weights, **settings)[0]

    def add_many(
        self, tops: int, type: str, *bottoms: str, weights: Sequence[ArrayLike] = (), **settings: Any
    ) -> list[str]:
        """As `add`, for a layer with any number of tops."""
        name = self._layer_names.fresh(f"{self.origin}_{type.lower()}")
        block: dict[str, Any] = {_BLOCKS.get(type, f"{type.lower()}_param"): settings} if settings else {}
        return self.put(LayerParameter(name=name, type=type, **block), bottoms, tops, weights)

    def put(
        self, definition: LayerParameter, bottoms: Sequence[str], tops: int = 1, weights: Sequence[ArrayLike] = ()
    ) -> list[str]:
        """Append a layer of this definition, and return its tops. Setting it up finds their shapes."""
        definition.bottom[:], definition.top[:] = bottoms, [""] * tops
        results = [Blob() for _ in range(tops)]
        create_layer(definition).setup([Blob(self.shapes[name]) for name in bottoms], results)
        return self.append(definition, bottoms, [blob.shape for blob in results], weights)

    def append(
        self, definition: LayerParameter, bottoms: Sequence[str], shapes: Sequence[Shape], weights: Sequence[ArrayLike]
    ) -> list[str]:
        """As `put`, for a layer whose tops' shapes are known."""
        layer = self.net.layer.add()
        layer.CopyFrom(definition)
        layer.bottom[:], layer.top[:] = bottoms, [self.blob(layer.name, shape) for shape in shapes]
        for array in weights:
            encode_blob(array, into=layer.blobs.add())
        return list(layer.top)

    def maker(self, blob: str) -> LayerParameter | None:
        """None for the top of a layer that has no rewrite."""
        return next((layer for layer in reversed(self.net.layer) if blob in layer.top), None)

    def freeze(self) -> None:
        """Keep solvers away from the last layer's one blob."""
        self.net.layer[-1].param.add(lr_mult=0, decay_mult=0)

    def blob(self, wish: str, shape: Shape) -> str:
        name = self._blob_names.fresh(wish)
        self.shapes[name] = shape
        return name


_BLOCKS = {
    "BatchNorm": "batch_norm_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
}
"""The types whose block is not their name in lower case."""
