"""cv2.dnn's DetectionModel: from an image to boxes, with an SSD, a Faster R-CNN or a YOLO."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.dnn.boxes import NMSBoxesBatched
from caffelite.dnn.models import Model
from caffelite.dnn.net import Net
from caffelite.dnn.readers import Source
from caffelite.engine import Array
from caffelite.errors import DefinitionError

Found = tuple[NDArray[np.int32], Array, NDArray[np.int32]]
"""Each detection's class, its score, and its box (x, y, width, height) in the image's pixels."""


class DetectionModel(Model):
    def __init__(self, model: Net | Source = "", config: Source = "", *, network: Net | None = None) -> None:
        super().__init__(model, config, network=network)
        net = self._net
        ends = [net.before_suppression(net.getLayer(n)) for n in net.getUnconnectedOutLayers()]
        if (types := {layer.type for layer in ends}) not in ({"DetectionOutput"}, {"Region"}):
            raise DefinitionError(f"DetectionModel needs a net that ends in DetectionOutput or Region, not in {types}")
        self._outputs, self._is_yolo = [layer.name for layer in ends], "Region" in types
        self._across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(
        self, frame: ArrayLike, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> Found | tuple[tuple[()], ...]:
        """`nmsThreshold` is for YOLO, where 0 suppresses nothing. As in OpenCV, no detection is three empty tuples."""
        rows = np.concatenate([y.reshape(-1, y.shape[-1]) for y in self.predict(frame)])
        extent = np.array(self._settings["size"] if self._takes_image_size else np.shape(frame)[1::-1], np.float32)
        classes, scores, boxes = (_yolo if self._is_yolo else _ssd)(rows, np.float32(confThreshold), extent)
        boxes[:, :2] = boxes[:, :2].clip(0, extent - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, extent - boxes[:, :2])
        kept = np.arange(len(scores))
        if self._is_yolo and nmsThreshold:
            rivals = classes * (not self._across_classes)
            kept = np.array(NMSBoxesBatched(boxes, scores, rivals, confThreshold, nmsThreshold), int)
            kept = kept[rivals[kept].argsort(kind="stable")]
        return (classes[kept], scores[kept], boxes[kept]) if len(kept) else ((), (), ())


def _ssd(rows: Array, threshold: np.float32, extent: Array) -> Found:
    """Corners are in pixels, unless that would make the box tiny: then they are fractions of the image."""
    rows = rows[rows[:, 2] >= threshold]
    pixels, scaled = rows[:, 3:].astype(np.int32), (rows[:, 3:] * np.tile(extent, 2)).astype(np.int32)
    boxes = np.where((pixels[:, 2:] - pixels[:, :2] < 2).any(axis=1, keepdims=True), scaled, pixels)
    boxes[:, 2:] -= boxes[:, :2] - 1
    return rows[:, 1].astype(np.int32), rows[:, 2], boxes


def _yolo(rows: Array, threshold: np.float32, extent: Array) -> Found:
    rows = rows[rows[:, 5:].max(axis=1) >= threshold]
    boxes = (rows[:, :4] * np.tile(extent, 2)).astype(np.int32)
    boxes[:, :2] -= boxes[:, 2:] // 2
    return rows[:, 5:].argmax(axis=1).astype(np.int32), rows[:, 5:].max(axis=1), boxes
