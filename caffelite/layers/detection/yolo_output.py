"""MobileNet-YOLO's last step: from the maps of a YOLO v3 to a list of detections."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Array, Blob
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.base import Layer
from caffelite.layers.detection.nms import suppress
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import Yolov3DetectionOutputParameter


class Yolov3DetectionOutput(Layer, type="Yolov3DetectionOutput", bottoms=(1, 5), tops=1):
    """Decodes a box for each cell and anchor of each bottom, and suppresses those that overlap a better one.

    The top is as DetectionOutput's, with labels from 1. Boxes of different classes suppress each other too. Unlike in
    the fork, each image of a batch has its own detections.
    """

    param: Yolov3DetectionOutputParameter
    labels = (0, 1, 2, 3, 4)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        param, maps = self.param, len(bottom)
        if not param.num_classes or not param.num_box:
            raise DefinitionError("num_classes and num_box must be at least 1")
        if param.mask_group_num != maps or len(param.anchors_scale) != maps or not all(param.anchors_scale):
            raise DefinitionError(f"{maps} bottom(s) need that mask_group_num, and a positive anchors_scale each")
        if len(param.mask) != maps * param.num_box or max(param.mask) >= len(param.biases) // 2:
            raise DefinitionError(f"mask must give {maps * param.num_box} numbers of pairs of biases")
        sizes = np.array([param.biases[2 * n : 2 * n + 2] for n in param.mask], np.float32).reshape(maps, -1, 2)
        self.anchors = sizes / np.array(param.anchors_scale, np.float32)[:, None, None]  # in cells
        top[0].reshape(1, 1, 1, 7)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        wanted = image_shape(bottom[0].shape)[0], self.param.num_box * (5 + self.param.num_classes)
        if any(image_shape(blob.shape)[:2] != wanted for blob in bottom):
            raise ShapeError(f"each bottom needs {wanted[0]} image(s) of {wanted[1]} channels")

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param, found = self.param, [np.empty((0, 7))]
        for image, maps in enumerate(zip(*(blob.data for blob in bottom), strict=True)):
            rows = np.concatenate(list(map(_decode, maps, self.anchors)))
            boxes, labels, scores = rows[:, :4], rows[:, 4:].argmax(axis=1) + 1, rows[:, 4:].max(axis=1)
            _, kept = suppress(boxes, scores, param.nms_threshold, above=param.confidence_threshold)
            found.append(np.column_stack([np.full(len(kept), image), labels[kept], scores[kept], boxes[kept]]))
        if not any(map(len, found)):
            found += [np.array([[image, *[-1] * 6]]) for image in range(bottom[0].shape[0])]
        top[0].adopt(np.concatenate(found, dtype=np.float32)[None, None])


def _decode(x: Array, anchors: Array) -> Array:
    """A row for each cell and anchor: its corners as fractions of the image, and a score for each class."""
    channels, height, width = x.shape
    x = x.reshape(len(anchors), channels // len(anchors), height * width).transpose(2, 0, 1)
    cells = np.indices((height, width), np.float32)[::-1].reshape(2, -1).T[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        chances = 1 / (1 + np.exp(-x))
        centre, half = cells + chances[..., :2], np.exp(x[..., 2:4]) * anchors / 2
        corners = np.concatenate([centre - half, centre + half], axis=2) / np.array([width, height] * 2, np.float32)
    return np.concatenate([corners, chances[..., 4:5] * chances[..., 5:]], axis=2).reshape(-1, x.shape[2] - 1)
