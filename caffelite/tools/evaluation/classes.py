"""Scoring nets that give a class to each example, or to each of its pixels."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array, Shape, canonical_axis
from caffelite.errors import DataError, ShapeError
from caffelite.tools.drawing import VOID, tint
from caffelite.tools.evaluation.confusion import Confusion, mean, share
from caffelite.tools.evaluation.definition import Task
from caffelite.tools.evaluation.scorer import Batch, Facts, Mistake, Scorer, side_by_side
from caffelite.tools.sheets import LARGE, SMALL

_TOP = 5


def positions(scores: Shape, axis: int) -> Shape:
    """The axes of an example's scores besides that of the classes."""
    axis = canonical_axis(axis, scores)
    return scores[1:axis] + scores[axis + 1 :]


class _ClassScorer(Scorer):
    def __init__(self, task: Task, shape: Shape, names: Mapping[int, str], most_mistakes: int) -> None:
        super().__init__(names, most_mistakes)
        self._axis, self._ignored = canonical_axis(task.axis, shape), task.ignored_labels
        self._min_is_better = task.min_is_better
        self._classes = shape[self._axis]
        if self._axis == 0 or self._classes < 2:
            raise ShapeError(f"scores need a batch axis, and two or more classes on axis {task.axis}, not {shape}")

    def _read(self, batch: Batch) -> tuple[Array, NDArray[np.int64], NDArray[np.bool_]]:
        """Scores as (examples, classes, positions), and the labels and whether they count as (examples, positions)."""
        scores, count = np.moveaxis(batch.predictions, self._axis, 1), len(batch.names)
        places = prod(scores.shape[2:])
        if batch.labels.size != len(scores) * places or len(scores) < count:
            raise ShapeError(
                f"scores of shape {batch.predictions.shape} and labels of shape {batch.labels.shape} "
                f"do not fit each other and {count} examples"
            )
        labels = np.trunc(batch.labels.reshape(len(scores), places)[:count])
        scores = scores[:count].reshape(count, self._classes, places)
        counted = ~np.isin(labels, self._ignored)
        if (wrong := counted & ~((labels >= 0) & (labels < self._classes))).any():
            raise DataError(
                f"{batch.names[int(wrong.any(axis=1).argmax())]!r} has label {labels[wrong][0]:g}, "
                f"which is outside the range 0..{self._classes - 1} of the net's classes, and is no ignore_label"
            )
        if np.isnan(highest := scores.reshape(count, -1).max(axis=1)).any():
            raise DataError(f"the scores of {batch.names[np.isnan(highest).argmax()]!r} are NaN")
        return -scores if self._min_is_better else scores, np.where(counted, labels, 0).astype(np.int64), counted


class ClassificationScorer(_ClassScorer):
    """The lower class wins a tie. A mistake is as bad as the predicted class's score is above the true one's."""

    kind = "classification"
    _in_top = 0

    def add(self, batch: Batch) -> None:
        all_scores, all_labels, counted = self._read(batch)
        items = np.flatnonzero(counted)
        scores, true = all_scores[items, :, 0], all_labels[items, 0]
        predicted = scores.argmax(axis=1)
        self.confusion.add(true, predicted)
        own = np.take_along_axis(scores, true[:, None], axis=1)
        ahead = (scores > own) | ((scores == own) & (np.arange(self._classes) < true[:, None]))
        self._in_top += int((ahead.sum(axis=1) < _TOP).sum())
        for row in np.flatnonzero(predicted != true).tolist():
            item, best, right = int(items[row]), int(predicted[row]), int(true[row])
            margin = float(scores[row, best]) - float(scores[row, right])
            describe = partial(self._mistake, batch, item, right, best)
            self.note_mistake(margin if margin > 0 else 0, batch.first + item, describe)

    def summary(self) -> Facts:
        counts = self.confusion.by_class(range(self._classes)).values()
        return {
            "accuracy": self.confusion.accuracy(),
            "top_5_accuracy": share(self._in_top, self.confusion.cells.total()),
            "mean_recall": mean(count.recall for count in counts),
            "mean_f1": mean(count.f1 for count in counts),
        }

    def by_class(self) -> dict[int, Facts]:
        return {
            label: {"examples": counts.true, "precision": counts.precision, "recall": counts.recall, "f1": counts.f1}
            for label, counts in self.confusion.by_class(range(self._classes)).items()
        }

    def _mistake(self, batch: Batch, item: int, true: int, predicted: int) -> Mistake:
        facts = {"example": batch.names[item], "true": true, "predicted": predicted}
        return Mistake.of(
            facts, batch.picture(item, SMALL), f"is {self.name(true)}", f"taken for {self.name(predicted)}"
        )


class SegmentationScorer(_ClassScorer):
    """Pixels are counted over the whole test. An example is as bad as the share of its pixels that are wrong."""

    kind = "segmentation"

    def add(self, batch: Batch) -> None:
        scores, true, counted = self._read(batch)
        predicted = scores.argmax(axis=1)
        self.confusion.add(true[counted], predicted[counted])
        wrong = ((predicted != true) & counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
        width = positions(batch.predictions.shape, self._axis)[-1:] or (1,)
        for item in np.flatnonzero(wrong).tolist():
            masks = np.where(counted[item], [true[item], predicted[item]], VOID).reshape(2, -1, *width)
            describe = partial(self._mistake, batch, item, masks, float(wrong[item]))
            self.note_mistake(wrong[item], batch.first + item, describe)

    def summary(self) -> Facts:
        counts = self.confusion.by_class(range(self._classes)).values()
        return {
            "mean_iou": mean(count.iou for count in counts),
            "pixel_accuracy": self.confusion.accuracy(),
            "mean_recall": mean(count.recall for count in counts),
        }

    def by_class(self) -> dict[int, Facts]:
        return {
            label: {"pixels": counts.true, "iou": counts.iou, "precision": counts.precision, "recall": counts.recall}
            for label, counts in self.confusion.by_class(range(self._classes)).items()
        }

    def _mistake(self, batch: Batch, item: int, masks: NDArray[Any], wrong: float) -> Mistake:
        gray = batch.picture(item, LARGE).convert("L")  # so that all colour is a mask's
        pictures = gray.convert("RGB"), gray.convert("RGB")
        for picture, mask in zip(pictures, masks, strict=True):
            tint(picture, mask)
        errors = Confusion()
        errors.add(*masks[:, masks[0] != masks[1]])
        (true, predicted), _ = errors.cells.most_common(1)[0]
        facts = {"example": batch.names[item], "wrong": wrong}
        caption = (
            f"true | predicted: {wrong:.1%} wrong",
            f"most often {self.name(true)} taken for {self.name(predicted)}",
        )
        return Mistake.of(facts, side_by_side(*pictures), *caption)
