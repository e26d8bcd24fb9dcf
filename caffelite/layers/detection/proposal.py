"""Faster R-CNN's regions of interest."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Array, Blob
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.base import Layer
from caffelite.layers.detection.boxes import moved, rounded
from caffelite.layers.detection.nms import suppress
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import ProposalParameter


class Proposal(Layer, type="Proposal", bottoms=3, tops=(1, 2)):
    """The best regions of one image, as rows (0, x1, y1, x2, y2). A second top receives their scores.

    The bottoms are the anchors' scores (background, then foreground), their offsets, and the image's height, width
    and scale, or scales down and across.
    """

    param: ProposalParameter
    labels = (0, 1, 2)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        if not all(min(values, default=0) > 0 for values in (self.param.ratio, self.param.scale)):
            raise DefinitionError("give at least one ratio and one scale, all positive")
        self._anchors = first_anchors(self.param)
        for blob, shape in zip(top, [(1, 5), (1,)], strict=False):
            blob.reshape(shape)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        anchors, cells = self._anchors.shape[1], image_shape(bottom[0].shape)[2:]
        wanted = [(1, 2 * anchors, *cells), (1, 4 * anchors, *cells)]
        if [bottom[0].shape, bottom[1].shape] != wanted or bottom[2].count < 3:
            raise ShapeError(
                f"one image and {anchors} anchors need scores {wanted[0]}, offsets {wanted[1]} and 3 or 4 image facts"
            )

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param, anchors, facts = self.param, self._anchors.shape[1], bottom[2].data.ravel()[:4]
        cells = np.indices(bottom[0].shape[2:], np.float32)[[1, 0, 1, 0]].reshape(4, -1, 1)
        deltas = bottom[1].data.reshape(anchors, 4, -1).transpose(1, 2, 0)  # (coordinate, cell, anchor)
        boxes = moved(self._anchors[:, None] + cells * param.feat_stride, deltas, 1).reshape(4, -1)
        boxes = boxes.clip(0, facts[[1, 0, 1, 0], None] - 1)
        large = (boxes[2:] - boxes[:2] + 1 >= param.min_size * facts[[-1, 2], None]).all(axis=0)
        scores = bottom[0].data.reshape(2, anchors, -1)[1].T.ravel() * large
        _, best = suppress(
            boxes.T, scores, param.nms_thresh, top_k=param.pre_nms_topn, limit=param.post_nms_topn, inclusive=True
        )
        for blob, array in zip(top, [np.pad(boxes.T[best], [(0, 0), (1, 0)]), scores[best]], strict=False):
            blob.adopt(np.ascontiguousarray(array))


def first_anchors(param: ProposalParameter) -> Array:
    """(4, anchors), around the first cell."""
    ratios = np.array(param.ratio, np.float32)
    widths = rounded(np.sqrt(param.base_size**2 / ratios))
    sizes = np.multiply.outer([widths, rounded(widths * ratios)], np.array(param.scale, np.float32)).reshape(2, -1)
    corners: Array = np.concatenate([param.base_size - sizes, param.base_size + sizes - 2]) / 2
    return corners
