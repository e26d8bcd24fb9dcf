"""Caffe's Split layers, which give each use of a blob a copy of its own."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence

from caffelite.errors import DefinitionError, did_you_mean
from caffelite.proto.caffe_pb2 import LayerParameter

Reader = tuple[LayerParameter, int]  # a layer and the index of one of its bottoms


def insert_splits(
    layers: Sequence[LayerParameter], where: Callable[[int], str] | None = None
) -> list[tuple[LayerParameter, int]]:
    """Copies of `layers` with a Split after each top that has several uses, a loss weight being one.

    Each comes with its index in `layers`; a Split has its producer's. `where` turns such an index into a place for an
    error to name.
    """
    for index, complaint in unknown_bottoms(layers):
        raise DefinitionError(f"{where(index)}: {complaint}" if where else complaint)
    copies = [copy.deepcopy(layer) for layer in layers]
    readers: list[list[list[Reader]]] = []  # by layer and top
    latest: dict[str, list[Reader]] = {}
    for index, layer in enumerate(copies):
        for position, name in enumerate(layer.bottom):
            latest[name].append((layer, position))
        readers.append([[] for _ in layer.top])
        latest.update(zip(layer.top, readers[index], strict=True))

    result = []
    for index, layer in enumerate(copies):
        result.append((layer, index))
        result += [(split, index) for top, uses in enumerate(readers[index]) if (split := _split(layer, top, uses))]
    return result


def unknown_bottoms(layers: Sequence[LayerParameter]) -> Iterator[tuple[int, str]]:
    """The index of the first layer to read each blob that no earlier layer produces, and a complaint."""
    known: dict[str, None] = {}
    for index, layer in enumerate(layers):
        for position, name in enumerate(layer.bottom):
            if name not in known:
                yield index, _unknown_bottom(layer, position, known, layers[index + 1 :])
                known[name] = None
        known.update(dict.fromkeys(layer.top))


def _split(producer: LayerParameter, top: int, readers: list[Reader]) -> LayerParameter | None:
    """The Split that this top needs, if any, with its readers and its loss weight moved to it."""
    weight = producer.loss_weight[top] if top < len(producer.loss_weight) else 0
    uses = len(readers) + bool(weight)
    if uses < 2:
        return None
    blob = producer.top[top]
    name = f"{blob}_{producer.name}_{top}_split"
    split = LayerParameter(name=name, type="Split", bottom=[blob], top=[f"{name}_{use}" for use in range(uses)])
    if weight:
        split.loss_weight.extend([weight] + [0] * len(readers))
        # Caffe clears the whole list, which drops the other tops' weights and revives a loss layer's default of 1.
        producer.loss_weight[top] = 0
    for (reader, position), branch in zip(readers, split.top[bool(weight) :], strict=True):
        reader.bottom[position] = branch
    return split


def _unknown_bottom(
    layer: LayerParameter, position: int, known: Collection[str], later: Sequence[LayerParameter]
) -> str:
    name = layer.bottom[position]
    complaint = f"Unknown bottom blob '{name}' (layer '{layer.name}', bottom index {position})."
    for other in later:
        if name in other.top and name not in other.bottom:
            return f"{complaint} Layer '{other.name}' produces it further down, but layers run in the order written."
    if not known:
        return f"{complaint} The net has no inputs: an `input` counts only with an input_shape {{ dim: ... }}."
    return complaint + did_you_mean(name, known)
