"""Telling true detections from false ones, as PASCAL VOC does."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array, Blob
from caffelite.errors import DataError, DefinitionError, ShapeError
from caffelite.layers.base import Layer, saved_count
from caffelite.layers.detection.boxes import overlaps
from caffelite.layers.detection.image_sizes import in_pixels, read_image_sizes
from caffelite.proto.caffe_pb2 import DetectionEvaluateParameter

MOST_CLASSES = 1 << 20


class DetectionEvaluate(Layer, type="DetectionEvaluate", bottoms=2, tops=1):
    """Compares DetectionOutput's rows with AnnotatedData's. A test turns the top into the mean average precision.

    The top is 1 x 1 x rows x 5. Each class but the background has a row (-1, class, objects, -1, -1), and then each
    detection has one of image, class, score, true and false. A detection is true if it is the best to overlap an
    object of its class enough. If that object is difficult and those are not evaluated, it is neither true nor false.
    """

    param: DetectionEvaluateParameter
    labels = (0, 1)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self._judge = Judge(self.param)
        self._seen = 0  # images
        top[0].reshape(1, 1, len(self._judge.classes), 5)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        check_widths(*(blob.shape for blob in bottom))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        detections, objects = bottom[0].peek().reshape(-1, 7), bottom[1].peek().reshape(-1, 8)
        top[0].adopt(self._judge.rows(detections, objects, self._seen)[None, None])
        # An image in which nothing is and nothing was found has no row, so only the net's input tells of it.
        listed = np.concatenate([detections[:, 0], objects[:, 0]]).max(initial=-1) + 1
        self._seen += max(self._batch_size, int(listed))

    def save_state(self) -> list[int]:
        return [self._seen]

    def load_state(self, state: Sequence[int]) -> None:
        self._seen = saved_count(state, "a DetectionEvaluate")

    def skip(self, passes: int) -> None:
        self._seen = passes * self._batch_size

    @property
    def _batch_size(self) -> int:
        return self.first_blob.shape[0] if self.first_blob is not None and self.first_blob.shape else 0


def check_widths(detections: Sequence[int], objects: Sequence[int]) -> None:
    if (*detections[-1:], *objects[-1:]) != (7, 8):
        raise ShapeError("the detections must be rows of 7 numbers, and the labels rows of 8, as AnnotatedData gives")


class Judge:
    """What a DetectionEvaluate layer computes, without its place in the data."""

    def __init__(self, param: DetectionEvaluateParameter) -> None:
        if not 1 <= param.num_classes <= MOST_CLASSES:
            raise DefinitionError(f"num_classes must be from 1 to {MOST_CLASSES:,}, not {param.num_classes}")
        if not 0 < param.overlap_threshold <= 1:
            raise DefinitionError(f"overlap_threshold must be above 0 and at most 1, not {param.overlap_threshold:g}")
        self.param = param
        labels = np.arange(param.num_classes)
        self.classes = labels[labels != param.background_label_id]
        """All but the background."""
        self.sizes = read_image_sizes(param.name_size_file) if param.name_size_file else []

    def rows(self, detections: Array, objects: Array, first_image: int) -> Array:
        """The layer's top for a batch that starts with the image of this number."""
        detections, objects = self.real_detections(detections), self.real_objects(objects)
        counts = np.full((len(self.classes), 5), -1, np.float32)
        counts[:, 1] = self.classes
        labels = objects[self.is_evaluated(objects), 1].astype(int)
        counts[:, 2] = np.bincount(labels, minlength=self.param.num_classes)[self.classes]

        image, label, score = detections[:, :3].T
        detections = detections[np.lexsort((-score, label, image))]
        images, starts = np.unique(detections[:, 0], return_index=True)
        judged = (
            self._judged(found, objects[objects[:, 0] == image], first_image + int(image))
            for image, found in zip(images, np.split(detections, starts[1:]), strict=False)
        )
        return np.concatenate([counts, *judged])

    def real_detections(self, rows: Array) -> Array:
        """Without the rows that stand for nothing."""
        return self._checked(rows[(rows[:, 1] != -1) & (rows[:, 1] != self.param.background_label_id)], "a detection")

    def real_objects(self, rows: Array) -> Array:
        """Without the row that stands for a batch without any."""
        return self._checked(rows[rows[:, 0] != -1], "an object")

    def is_evaluated(self, objects: Array) -> NDArray[np.bool_]:
        evaluated: NDArray[np.bool_] = (objects[:, 7] == 0) | self.param.evaluate_difficult_gt
        return evaluated

    def overlaps(self, detections: Array, objects: Array, image: int) -> Array:
        """The IoU of each detection with each object, all in the image of this number."""
        boxes = detections[:, 3:7], objects[:, 3:7]
        if not self.sizes:
            return overlaps(*boxes)
        size = self.sizes[image % len(self.sizes)]
        found, true = (in_pixels(corners, size, self.param.resize_param) for corners in boxes)
        return overlaps(found, true, extra=1)

    def _judged(self, detections: Array, objects: Array, image: int) -> Array:
        """The rows for one image's detections, which are by falling score within each class."""
        rows = np.zeros((len(detections), 5), np.float32)
        rows[:, :3], rows[:, 4] = detections[:, :3], 1
        if len(objects):
            overlap = np.where(detections[:, 1:2] == objects[:, 1], self.overlaps(detections, objects, image), 0)
            near = np.flatnonzero(overlap.max(axis=1) >= self.param.overlap_threshold)
            nearest = overlap[near].argmax(axis=1)
            _, firsts = np.unique(nearest, return_index=True)
            rows[near[firsts], 3:] = 1, 0
            rows[near[~self.is_evaluated(objects)[nearest]], 3:] = 0, 0
        return rows

    def _checked(self, rows: Array, what: str) -> Array:
        param = self.param
        if len(wrong := rows[~np.isin(rows[:, 1], self.classes), 1]):
            raise DataError(
                f"{what} has label {wrong[0]:g}, but num_classes is {param.num_classes} "
                f"and the background is {param.background_label_id}"
            )
        if len(wrong := rows[~((rows[:, 0] >= 0) & (rows[:, 0] < 2**31)), 0]):
            raise DataError(f"{what} is in image {wrong[0]:g} of the batch")
        return rows
