"""Scoring a detector."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array
from caffelite.layers.detection.detection_evaluate import Judge, check_widths
from caffelite.net.average_precision import Rankings
from caffelite.text import printable
from caffelite.tools.drawing import Box, outline
from caffelite.tools.evaluation.confusion import mean
from caffelite.tools.evaluation.scorer import Batch, Facts, Mistake, Scorer, side_by_side
from caffelite.tools.sheets import LARGE

_UNPAIRED = -1


class DetectionScorer(Scorer):
    """Average precision is from all detections. All else is from those whose score reaches the `threshold`.

    In the confusion matrix, a missed object is predicted as the background, and a detection of nothing truly is that.
    """

    kind = "detection"

    def __init__(
        self, judge: Judge, ap_version: str, threshold: float, names: Mapping[int, str], most_mistakes: int
    ) -> None:
        self._background = judge.param.background_label_id
        super().__init__({**names, self._background: "(nothing)"}, most_mistakes)
        self._judge, self._threshold = judge, threshold
        self._rankings, self._ap_version = Rankings(ap_version), ap_version

    def add(self, batch: Batch) -> None:
        check_widths(batch.predictions.shape, batch.labels.shape)
        detections = self._judge.real_detections(batch.predictions.reshape(-1, 7))
        objects = self._judge.real_objects(batch.labels.reshape(-1, 8))
        detections, objects = (rows[rows[:, 0] < len(batch.names)] for rows in (detections, objects))
        self._rankings.add(self._judge.rows(detections, objects, batch.first))
        sure = detections[detections[:, 2] >= self._threshold]
        sure = sure[np.argsort(-sure[:, 2], kind="stable")]
        for item in range(len(batch.names)):
            self._add_image(batch, item, sure[sure[:, 0] == item], objects[objects[:, 0] == item])

    def summary(self) -> Facts:
        return {
            "mAP": mean(self._average_precisions().values()),
            "ap_version": self._ap_version,
            "overlap_threshold": float(f"{self._judge.param.overlap_threshold:g}"),
            "score_threshold": self._threshold,
        }

    def by_class(self) -> dict[int, Facts]:
        precisions = self._average_precisions()
        return {
            label: {"objects": c.true, "AP": precisions[label], "precision": c.precision, "recall": c.recall}
            for label, c in self.confusion.by_class(precisions).items()
        }

    def _average_precisions(self) -> dict[int, float | None]:
        truths = self._rankings.truths
        return {label: value if truths[label] else None for label, value in self._rankings.by_class().items()}

    def _add_image(self, batch: Batch, item: int, detections: Array, objects: Array) -> None:
        evaluated = self._judge.is_evaluated(objects)
        partners = self._partners(detections, objects, batch.first + item)
        true = np.append(objects[:, 1], self._background)[partners]
        counted = np.append(evaluated, True)[partners]
        unseen = evaluated & ~np.isin(np.arange(len(objects)), partners)
        self.confusion.add(true[counted], detections[counted, 1])
        self.confusion.add(objects[unseen, 1], np.full(unseen.sum(), self._background))

        right = true == detections[:, 1]
        false = detections[counted & ~right]
        missed = objects[evaluated & ~np.isin(np.arange(len(objects)), partners[right])]
        if len(false) or len(missed):
            describe = partial(self._mistake, batch, item, false, missed)
            self.note_mistake(len(missed) + float(false[:, 2].sum()), batch.first + item, describe)

    def _partners(self, detections: Array, objects: Array, image: int) -> NDArray[np.intp]:
        """The object that each detection stands for. Those of the right class choose first, and then by score."""
        partners = np.full(len(detections), _UNPAIRED)
        if not len(objects):
            return partners
        overlap = self._judge.overlaps(detections, objects, image)
        near, evaluated = overlap >= self._judge.param.overlap_threshold, self._judge.is_evaluated(objects)
        for allowed in near & (detections[:, 1:2] == objects[:, 1]), near:
            for number in np.flatnonzero(allowed.any(axis=1) & (partners == _UNPAIRED)):
                best = np.where(allowed[number], overlap[number], 0).argmax()
                if best not in partners or not evaluated[best]:
                    partners[number] = best
        return partners

    def _mistake(self, batch: Batch, item: int, false: Array, missed: Array) -> Mistake:
        left = batch.picture(item, LARGE)
        right = left.copy()

        def box(row: Array, caption: str) -> Box:
            corners = np.sort(np.nan_to_num(row[3:7]).clip(0, 1).reshape(2, 2), axis=0) * np.subtract(left.size, 1)
            return Box(corners.ravel().tolist(), int(row[1]), printable(caption)[:40])

        outline(left, [box(row, self.name(int(row[1]))) for row in missed])
        outline(right, [box(row, f"{self.name(int(row[1]))} {row[2]:.2f}") for row in false[::-1]])
        facts = {"example": batch.names[item], "missed": len(missed), "false": len(false)}
        return Mistake.of(facts, side_by_side(left, right), f"{len(missed)} missed | {len(false)} false")
