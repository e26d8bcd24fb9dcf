"""cv2.dnn's DetectionModel: from an image to boxes, with an SSD or a YOLO."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.dnn.boxes import NMSBoxesBatched
from caffelite.dnn.images import Scalar, blobFromImage
from caffelite.dnn.net import Net
from caffelite.dnn.readers import Source, readNet
from caffelite.engine import Array
from caffelite.errors import DefinitionError

Found = tuple[NDArray[np.int32], Array, NDArray[np.int32]]
"""Each detection's class, its score, and its box (x, y, width, height) in the image's pixels."""


class DetectionModel:
    """Takes a net, or the files that `readNet` takes."""

    def __init__(self, model: Net | Source, config: Source = "") -> None:
        self._net = net = model if isinstance(model, Net) else readNet(model, config)
        # A YOLO v2 head is read from before its own suppression.
        ends = [net.getLayer(n - (net.getLayer(n).type == "RegionNMS")) for n in net.getUnconnectedOutLayers()]
        if (types := {layer.type for layer in ends}) not in ({"DetectionOutput"}, {"Region"}):
            raise DefinitionError(f"DetectionModel needs a net that ends in DetectionOutput or Region, not in {types}")
        self._outputs, self._is_yolo = [layer.name for layer in ends], "Region" in types
        self._across_classes = False
        self.setInputParams(size=next((shape[:1:-1] for shape in net.declared_shapes if len(shape) == 4), None))

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Sequence[int] | None = None,
        mean: Scalar | None = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """The arguments for `blobFromImage`."""
        self._settings: dict[str, Any] = {
            "scalefactor": scale,
            "size": size,
            "mean": mean,
            "swapRB": swapRB,
            "crop": crop,
        }

    def setInputSize(self, width: int | Sequence[int], height: int | None = None) -> Self:
        return self._set(size=width if height is None else (width, height))

    def setInputScale(self, scale: float) -> Self:
        return self._set(scalefactor=scale)

    def setInputMean(self, mean: Scalar) -> Self:
        return self._set(mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        return self._set(swapRB=swapRB)

    def setInputCrop(self, crop: bool) -> Self:
        return self._set(crop=crop)

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def detect(
        self, frame: ArrayLike, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> Found | tuple[tuple[()], ...]:
        """`nmsThreshold` is for YOLO, where 0 suppresses nothing. As in OpenCV, no detection is three empty tuples."""
        if self._settings["size"] is None:
            raise DefinitionError("The size of the net's input is not known: call setInputSize(width, height).")
        self._net.setInput(blobFromImage(frame, **self._settings))
        rows = np.concatenate([y.reshape(-1, y.shape[-1]) for y in self._net.forward(self._outputs)])
        extent = np.array(np.shape(frame)[1::-1], np.float32)
        classes, scores, boxes = (_yolo if self._is_yolo else _ssd)(rows, np.float32(confThreshold), extent)
        boxes[:, :2] = boxes[:, :2].clip(0, extent - 1)
        boxes[:, 2:] = boxes[:, 2:].clip(1, extent - boxes[:, :2])
        kept = np.arange(len(scores))
        if self._is_yolo and nmsThreshold:
            rivals = classes * (not self._across_classes)
            kept = np.array(NMSBoxesBatched(boxes, scores, rivals, confThreshold, nmsThreshold), int)
            kept = kept[rivals[kept].argsort(kind="stable")]
        return (classes[kept], scores[kept], boxes[kept]) if len(kept) else ((), (), ())

    def _set(self, **settings: Any) -> Self:
        self._settings |= settings
        return self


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
