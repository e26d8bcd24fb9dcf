"""The heads of YOLO v2 to v4."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Blob, Softmax, Tensor, concatenate, constant, exp, positions, sigmoid, where
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.base import Layer
from caffelite.layers.detection.nms import suppress
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import RegionParameter


class Region(OpLayer, type="Region", bottoms=(1, 2), tops=1):
    """Decodes a map (batch, height, width, anchors * (5 + classes)) into a row for each cell and anchor.

    A row is a box's centre and size as fractions of the image, its objectness, and that times each class's probability,
    or 0 unless it is above `threshold`. Anchors are measured in pixels of the second bottom, or without one in cells.
    The top is (batch, rows, 5 + classes).
    """

    param: RegionParameter

    def value(self, x: Tensor, image: Tensor | None = None) -> Tensor:
        param, anchors, length = self.param, len(self.param.anchor) // 2, 5 + self.param.classes
        if not param.classes or not anchors or len(param.anchor) % 2:
            raise DefinitionError("it needs classes, and a width and a height for each anchor")
        if x.ndim != 4 or (image is not None and image.ndim != 4):
            raise ShapeError("the bottoms must have 4 axes")
        batch, height, width, channels = x.shape
        if channels != anchors * length:
            raise ShapeError(
                f"{anchors} anchor(s) and {param.classes} class(es) need {anchors * length} channels, not {channels}"
            )
        x = x.reshape(batch, height * width, anchors, length)
        centre, size, objectness, classes = x[..., :2], x[..., 2:4], x[..., 4:5], x[..., 5:]
        if param.new_coords:
            size = 4 * size * size
        else:
            centre, size, objectness = sigmoid(centre), exp(size), sigmoid(objectness)
            classes = Softmax(3)(classes) if param.softmax else sigmoid(classes)

        grid = height, width, 1
        cells = pair(positions(grid, 1), positions(grid, 0)).reshape(height * width, 1, 2)
        centre = ((centre - 0.5) * param.scale_x_y + (cells + 0.5)) / pair(constant(width), constant(height))
        units = (width, height) if image is None else image.shape[:1:-1]
        size = size * (constant(np.reshape(param.anchor, (-1, 2))) / pair(*map(constant, units)))
        trusted = where(objectness < param.min_objectness, 0, objectness) if param.min_objectness else objectness
        scores = classes * trusted
        rows = concatenate([centre, size, objectness, where(scores > param.threshold, scores, 0)], axis=3)
        return rows.reshape(*[batch] * (batch != 1 or not param.squeeze), height * width * anchors, length)


def pair(across: Tensor, down: Tensor) -> Tensor:
    """The two side by side on the last axis."""
    return where(constant([0, 1]), down, across)


class RegionNMS(Layer, type="RegionNMS", bottoms=1, tops=1):
    """Region's rows, with a score of 0 where a box overlaps a better one of that class by more than `nms_threshold`."""

    param: RegionParameter

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if len(bottom[0].shape) not in (2, 3) or bottom[0].shape[-1] < 6:
            raise ShapeError("the bottom must be the top of a Region layer")
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        result = top[0].data
        result[...] = bottom[0].data
        for rows in result if result.ndim == 3 else [result]:
            centres, halves, scores = rows[:, :2], rows[:, 2:4] / 2, rows[:, 5:].T
            kept = suppress(np.hstack([centres - halves, centres + halves]), scores, self.param.nms_threshold, above=0)
            survivors = scores[kept]
            scores[...] = 0
            scores[kept] = survivors
