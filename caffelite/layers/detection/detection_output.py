"""SSD's last step: from offsets, scores and priors to a list of detections."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Array, Blob
from caffelite.errors import DefinitionError, FileError, warn
from caffelite.layers.base import Layer
from caffelite.layers.detection.boxes import decoded
from caffelite.layers.detection.nms import suppress
from caffelite.layers.detection.predictions import check_first_stage, first_stage_among, sizes_of
from caffelite.layers.detection.result_files import ResultFiles
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import DetectionOutputParameter


class DetectionOutput(Layer, type="DetectionOutput", bottoms=(3, 5), tops=1):
    """Decodes boxes from offsets, scores and priors, and suppresses those that overlap a better one of their class.

    The top is 1 x 1 x detections x 7: image, label, score, xmin, ymin, xmax, ymax. If nothing is found, each image
    has a row of its number and six -1. A fourth bottom is the image, which `clip` needs if boxes are in pixels.

    In RefineDet, a fourth and a fifth bottom are the first stage's scores and offsets. The offsets move the priors, and
    a prior that scores below `objectness_score` is background.

    With a `save_output_param`, each `num_test_image` images end in result files for VOC's, COCO's or ILSVRC's scorer.
    """

    param: DetectionOutputParameter
    labels = (0, 1, 2, 3, 4)
    _results: ResultFiles | None = None

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        param = self.param
        if not param.num_classes:
            raise DefinitionError("num_classes is missing")
        if not (param.nms_param.nms_threshold >= 0 and 0 < param.nms_param.eta <= 1):
            raise DefinitionError("nms_threshold must not be negative, and eta must be above 0 and at most 1")
        if param.clip and not param.normalized_bbox and len(bottom) != 4:
            raise DefinitionError("to clip boxes that are in pixels, the image must be a fourth bottom")
        if param.save_file:
            warn(f"DetectionOutput layer '{self.name}' writes no video to its save_file.")
        top[0].reshape(1, 1, self._padded_length(self._batch(bottom)) or 1, 7)
        self.reshape(bottom, top)
        self._results = self._result_files() if param.save_output_param.output_directory else None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param, (offsets, scores, priors, *others) = self.param, bottom
        locations, variances = 1 if param.share_location else param.num_classes, not param.variance_encoded_in_target
        sizes = sizes_of(offsets, scores, priors, param.num_classes, locations, variances=variances)
        if stage := first_stage_among(others):
            check_first_stage(stage, *sizes)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        batch, priors = self._batch(bottom), bottom[2].data
        priors = priors[0].reshape(priors.shape[1], -1, 4)
        predicted = [*bottom[:2], *first_stage_among(bottom[3:])]
        by_image = zip(*(blob.data.reshape(batch, blob.count // (batch or 1)) for blob in predicted), strict=True)
        limits = np.array(image_shape(bottom[3].shape)[:1:-1] * 2) - 1 if self._clips_pixels else 1
        found = [
            self._detect(n, self._boxes(priors, limits, *stage[1:], offsets), self._scores(scores, *stage[:1]))
            for n, (offsets, scores, *stage) in enumerate(by_image)
        ]
        count = sum(map(len, found))
        rows = np.zeros((max(count, self._padded_length(batch)) or batch, 7), np.float32)
        if count:
            np.concatenate(found, out=rows[:count])
        elif self.param.layout == DetectionOutputParameter.SSD:
            rows[:, 0], rows[:, 1:] = range(batch), -1
        top[0].adopt(rows[None, None])
        if self._results:
            for detections in found:
                self._results.add(detections)

    def save_state(self) -> list[int]:
        return [self._results.position] if self._results else []

    def load_state(self, state: Sequence[int]) -> None:
        if self._results and state:
            self._results.seek(state[0])

    def _result_files(self) -> ResultFiles | None:
        """Deployed nets often name their author's lists, and so those that are missing are only worth a warning."""
        try:
            return ResultFiles(self.param)
        except FileError as error:
            warn(f"DetectionOutput layer '{self.name}' writes no files. {error}")
            return None

    @property
    def _clips_pixels(self) -> bool:
        return self.param.clip and not self.param.normalized_bbox

    def _batch(self, bottom: Sequence[Blob]) -> int:
        return bottom[0].shape[0] if bottom[0].shape else 0

    def _padded_length(self, batch: int) -> int:
        return batch * max(self.param.keep_top_k, 0) if self.param.layout == DetectionOutputParameter.OPENCV else 0

    def _boxes(self, priors: Array, limits: Array | int, *stages: Array) -> Array:
        """(1 or classes, boxes, 4): the priors, moved by each stage's offsets in turn.

        Coordinates go first meanwhile, because NumPy is slow along short axes.
        """
        param, corners = self.param, priors[0].T[:, None].copy()
        for offsets in stages:
            deltas = offsets.reshape(priors.shape[1], -1, 4).T.copy()
            if not param.variance_encoded_in_target:
                deltas *= priors[1].T[:, None]
            corners = decoded(param.code_type, corners, deltas, extra=not param.normalized_bbox)
        boxes = np.stack(list(corners), axis=-1)
        return boxes.clip(0, limits, out=boxes) if param.clip else boxes

    def _scores(self, scores: Array, first_stage: Array | None = None) -> Array:
        """(classes, boxes), with -inf for the background."""
        param = self.param
        scores = scores.reshape(-1, param.num_classes).T.copy()
        if first_stage is not None:
            scores[:, first_stage[1::2] < np.float32(param.objectness_score)] = np.arange(len(scores))[:, None] == 0
        if 0 <= param.background_label_id < len(scores):
            scores[param.background_label_id] = -np.inf
        return scores

    def _detect(self, image: int, boxes: Array, scores: Array) -> Array:
        param, nms = self.param, self.param.nms_param
        labels, numbers = suppress(
            boxes,
            scores,
            nms.nms_threshold,
            above=param.confidence_threshold if param.HasField("confidence_threshold") else -np.inf,
            top_k=nms.top_k if nms.HasField("top_k") else -1,
            limit=param.keep_top_k,
            eta=nms.eta,
            inclusive=not param.normalized_bbox,
        )
        rows = np.empty((len(labels), 7), np.float32)
        rows[:, 0], rows[:, 1], rows[:, 2] = image, labels, scores[labels, numbers]
        rows[:, 3:] = boxes[labels % len(boxes), numbers]
        return rows[labels.argsort(kind="stable")] if param.layout == DetectionOutputParameter.SSD else rows
