"""Growing a NetParameter node by node. Each operator has a rule, which adds the layers that compute it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Shape
from caffelite.formats.onnx_import.graph import Graph, Node, UnsupportedError, Value
from caffelite.formats.onnx_import.names import Namespace, layer_names
from caffelite.proto import encode_blob
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

Bottom = Value | str
"""A value of the graph, or the name of a blob."""
Rule = Callable[["Builder", Node], Bottom | Sequence[Bottom]]
"""Adds a node's layers, and returns what holds each of its outputs."""

RULES: dict[str, Rule] = {}
FROZEN = {"lr_mult": 0, "decay_mult": 0}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Builder:
    """Blobs have the names of the model's values. A layer that only helps another is named `other/type`."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.readers = graph.readers()
        self.net = NetParameter(name=name)
        self._wishes = layer_names(graph.nodes)
        self._blobs = {value: value.name for value in graph.inputs}
        self._layer_names = Namespace()
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        self._blob_names = Namespace([*graph.outputs, *(value.name for value in values)])
        self._stem = ""
        for value in graph.inputs:
            shape = {"shape": [{"dim": value.shape}]}
            self.net.layer.add(
                name=self._layer_names.fresh(value.name), type="Input", top=[value.name], input_param=shape
            )

    def translate(self, node: Node) -> None:
        first, self._stem = len(self.net.layer), self._wishes[node]
        self._blobs.update((value, value.name) for value in node.outputs)  # so that a failure here is the only one
        if node.op not in RULES:
            raise UnsupportedError("no layer does this")
        results = RULES[node.op](self, node)
        blobs = [self.blob(x) for x in ([results] if isinstance(results, Bottom) else results)]
        if any(value in self.readers or value in self.graph.outputs.values() for value in node.outputs[len(blobs) :]):
            raise UnsupportedError("only its first output is supported")
        layers = self.net.layer[first:]
        made = {top for layer in layers if layer.type != "Parameter" for top in layer.top}
        for value, blob in zip(node.outputs, blobs, strict=False):
            self._blobs[value] = _rename(layers, blob, value.name) if blob in made else blob
        self._name(layers)

    def _name(self, layers: Sequence[LayerParameter]) -> None:
        learning = (layer for layer in layers if layer.blobs and all(spec.lr_mult for spec in layer.param))
        main = next(learning, layers[-1] if layers else None)
        for layer in layers:
            layer.name = self._layer_names.fresh(self._stem if layer is main else f"{self._stem}/{layer.type.lower()}")

    def finish(self) -> NetParameter:
        """Make the model's outputs the net's, which in Caffe are the blobs that no layer reads."""
        holders = {name: self.blob(value) for name, value in self.graph.outputs.items()}
        inputs = {value.name for value in self.graph.inputs}
        for blob in dict.fromkeys(holders.values()):
            names = [name for name, holder in holders.items() if holder == blob]
            is_read = any(blob in layer.bottom and blob not in layer.top for layer in self.net.layer)
            if len(names) == 1 and not is_read and blob not in inputs:
                _rename(self.net.layer, blob, names[0])
                continue
            if blob in names and blob not in inputs:
                blob = _rename(self.net.layer, blob, self._blob_names.fresh(f"{blob}/shared"))
            if tops := [name for name in names if name != blob]:
                self.net.layer.add(name=self._layer_names.fresh(tops[0]), type="Split", bottom=[blob], top=tops)
        read = {bottom for layer in self.net.layer for bottom in layer.bottom} | self.graph.outputs.keys()
        if unread := [top for layer in self.net.layer for top in layer.top if top not in read]:
            self.net.layer.add(name=self._layer_names.fresh("unused"), type="Silence", bottom=unread)
        return self.net

    def blob(self, x: Bottom) -> str:
        """A constant gets a Parameter layer on first use."""
        if isinstance(x, str):
            return x
        if x not in self._blobs:
            shape = {"shape": {"dim": x.shape}}
            self._blobs[x] = self.add("Parameter", blobs=[x.constant()], param=[FROZEN], parameter_param=shape)
        return self._blobs[x]

    def add(self, kind: str, *bottoms: Bottom, blobs: Sequence[ArrayLike] = (), **fields: Any) -> str:
        """Append a layer with one top, and return that. Settings that are None, and empty blocks, are left out."""
        return self.add_many(kind, 1, *bottoms, blobs=blobs, **fields)[0]

    def add_many(
        self, kind: str, count: int, *bottoms: Bottom, blobs: Sequence[ArrayLike] = (), **fields: Any
    ) -> list[str]:
        names = [self.blob(x) for x in bottoms]
        tops = [self._blob_names.fresh(f"{self._stem}/{kind.lower()}") for _ in range(count)]
        try:
            layer = self.net.layer.add(type=kind, bottom=names, top=tops, **fields)
        except (ValueError, TypeError) as error:
            raise UnsupportedError(f"a {kind} layer cannot have its settings: {error}") from error
        for field, block in layer.ListFields():
            if field.name.endswith("_param") and not block.ListFields():
                layer.ClearField(field.name)  # type: ignore[arg-type]
        for array in blobs:
            encode_blob(array, into=layer.blobs.add())
        return tops

    def add_in_place(self, kind: str, x: str, **fields: Any) -> str:
        self.add(kind, x, **fields)
        self.net.layer[-1].top[0] = x
        return x

    def power(self, x: Bottom, *, scale: float = 1, shift: float = 0, power: float = 1) -> Bottom:
        """(scale * x + shift) ^ power."""
        settings = {"power": unless(power, 1), "scale": unless(scale, 1), "shift": unless(shift, 0)}
        return x if (scale, shift, power) == (1, 0, 1) else self.add("Power", x, power_param=settings)

    def permute(self, x: Bottom, order: Sequence[int]) -> Bottom:
        return x if list(order) == sorted(order) else self.add("Permute", x, permute_param={"order": order})

    def reshape(self, x: Bottom, old: Shape, new: Shape) -> Bottom:
        """Only the axes that change are written, and the first takes what is left, so that other sizes work too."""
        if old == new:
            return x
        first = _common_length(old, new)
        kept = _common_length(old[: max(first, 1) - 1 : -1], new[: max(first, 1) - 1 : -1])
        replaced, dims = len(old) - first - kept, list(new[first : len(new) - kept])
        if not dims and first > 0:  # axes of length 1 go, by merging with the one before
            first, replaced, dims = first - 1, replaced + 1, [new[first - 1]]
        if len(dims) == 1 and replaced > 1:
            end = first + replaced - 1 if kept else None
            return self.add("Flatten", x, flatten_param={"axis": unless(first, 1), "end_axis": end})
        if dims and not first:
            dims[0] = -1
        settings = {"shape": {"dim": dims}, "axis": unless(first, 0), "num_axes": replaced if kept else None}
        return self.add("Reshape", x, reshape_param=settings)

    def expand(self, x: Bottom, old: Shape, new: Shape) -> Bottom:
        """Broadcast as NumPy does."""
        x = self.reshape(x, old, padded := with_rank(old, len(new)))
        return self.tile(x, [full // size for size, full in zip(padded, new, strict=True)])

    def tile(self, x: Bottom, repeats: Sequence[int]) -> Bottom:
        for axis, count in enumerate(repeats):
            if count != 1:
                x = self.add("Tile", x, tile_param={"axis": axis, "tiles": count})
        return x

    def gather(self, x: Bottom, rank: int, axis: int, indices: ArrayLike) -> Bottom:
        swap = [axis if n == 0 else 0 if n == axis else n for n in range(rank)]
        return self.permute(self.add("BatchReindex", self.permute(x, swap), Value.of(np.ravel(indices))), swap)


def unless(value: Any, default: Any) -> Any:
    """The value, or None if a prototxt can leave it out."""
    return None if value == default else value


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _common_length(a: Shape, b: Shape) -> int:
    return next((n for n, (left, right) in enumerate(zip(a, b, strict=False)) if left != right), min(len(a), len(b)))


def _rename(layers: Sequence[LayerParameter], old: str, new: str) -> str:
    for layer in layers:
        for blobs in layer.bottom, layer.top:
            blobs[:] = [new if name == old else name for name in blobs]
    return new
