"""A net from Darknet's files, with the list of layers that OpenCV shows for it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.dnn.layer import Layer
from caffelite.dnn.net import LayerKey, Net, Shapes
from caffelite.proto import NetDefinition

_SHOWN_AS = {
    "RegionNMS": "Region",
    "Scale": "BatchNorm",
    "ScaleChannels": "Scale",
    "Shortcut": "Eltwise",
    "Split": "Identity",
    "Subarray": "Slice",
    "Upsample": "Resize",
}


class DarknetNet(Net):
    """Of several layers that stand for one of OpenCV's, only the last is listed. The others' names have a /."""

    def __init__(self, definition: NetDefinition, origin: str) -> None:
        super().__init__(definition, (), origin)
        self._listed = [number for number, name in enumerate(self._layers) if "/" not in name]
        """For each listed layer, its number among all."""
        self._unlisted = {name: self._layers.pop(name) for name in list(self._layers) if "/" in name}
        for layer in self._layers.values():
            layer.type = _SHOWN_AS.get(layer.type, layer.type)

    def getLayer(self, layerId: LayerKey) -> Layer:
        if isinstance(layerId, str) and layerId in self._unlisted:
            return self._unlisted[layerId]
        return super().getLayer(layerId)

    def getLayersCount(self, layerType: str) -> int:
        return sum(self._layers[name].type == layerType for name in self.getLayerNames())

    def getLayersShapes(self, netInputShapes: ArrayLike) -> tuple[NDArray[np.int32], Shapes, Shapes]:
        numbers, inputs, outputs = super().getLayersShapes(netInputShapes)
        firsts = [0, *(number + 1 for number in self._listed[:-1])]
        return numbers[: len(firsts)], tuple(inputs[n] for n in firsts), tuple(outputs[n] for n in self._listed)

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        total, times = super().getPerfProfile()
        return total, np.add.reduceat(times, self._listed[:-1])

    def before_suppression(self, head: Layer) -> Layer:
        return self._unlisted.get(f"{head.name}/decoded", head)
