"""A net's layers as cv2.dnn shows them: numbered from 1, uniquely named, and each with outputs of its own."""

from collections.abc import Container, Iterable, Sequence
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from caffelite import layers
from caffelite.engine import Array
from caffelite.errors import WeightsError
from caffelite.proto import StoredBlob
from caffelite.proto.caffe_pb2 import LayerParameter


class Layer:
    """What `Net.getLayer` gives. It holds its weights until the net is built, and then shows those in use."""

    def __init__(self, name: str, type: str, outputs: Sequence[str], stored: Iterable[StoredBlob] = ()) -> None:
        self.name, self.type = name, type
        self.outputs = list(outputs)
        """The names of its blobs in the built net."""
        self.stored = list(stored)
        self.built: layers.Layer | None = None

    def __repr__(self) -> str:
        return f"<dnn {self.type} layer '{self.name}'>"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"stored": list(map(StoredBlob, self.blobs)), "built": None}

    def outputNameToIndex(self, outputName: str) -> int:
        """Layer 0's outputs are the net's inputs, so this is how scripts ask whether a net takes "im_info"."""
        return self.outputs.index(outputName) if outputName in self.outputs else -1

    @property
    def blobs(self) -> tuple[Array, ...]:
        if self.built:
            return tuple(blob.data for blob in self.built.blobs)
        self.stored = [StoredBlob(np.require(blob.data, np.float32, "W")) for blob in self.stored]
        return tuple(blob.data for blob in self.stored)

    @blobs.setter
    def blobs(self, arrays: Iterable[ArrayLike]) -> None:
        given = [StoredBlob(np.array(array, np.float32)) for array in arrays]
        if not self.built:
            self.stored = given
            return
        shapes, needed = [blob.data.shape for blob in given], [blob.shape for blob in self.built.blobs]
        if list(map(squeezed, shapes)) != list(map(squeezed, needed)):
            raise WeightsError(f"layer '{self.name}' needs blobs of shapes {needed}, not {shapes}")
        for blob, values in zip(self.built.blobs, given, strict=True):
            blob.assign(values.data.reshape(blob.shape))

    @property
    def in_use(self) -> list[StoredBlob]:
        """The weights of the built layer, to be read only."""
        return [StoredBlob(blob.peek()) for blob in self.built.blobs] if self.built else []


def separate_tops(definitions: Iterable[LayerParameter]) -> None:
    """Rename blobs so that no layer overwrites another's top. The engine fuses the layers all the same."""
    latest: dict[str, str] = {}
    taken: set[str] = set()
    for layer in definitions:
        layer.bottom[:] = [latest.get(name, name) for name in layer.bottom]
        taken.update(layer.bottom)
        for number, name in enumerate(layer.top):
            layer.top[number] = latest[name] = unique(name, taken, "#")
            taken.add(latest[name])


def unique(name: str, taken: Container[str], mark: str = "_") -> str:
    candidates = (f"{name}{mark}{number}" if number else name for number in count())
    return next(candidate for candidate in candidates if candidate not in taken)


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
