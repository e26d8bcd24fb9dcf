"""The loss for sequences whose labels are not aligned with their steps."""

from collections.abc import Sequence
from math import prod

import numpy as np

from caffelite.engine import Array, Blob, Shape
from caffelite.errors import DataError, DefinitionError, ShapeError, warn
from caffelite.kernels.ctc import Whole, ctc
from caffelite.layers.base import Layer
from caffelite.layers.text import transcripts
from caffelite.proto.caffe_pb2 import CtcLossParameter


class CtcLoss(Layer, type="CtcLoss", bottoms=2, tops=1):
    """From logits (T, N, classes) and labels (N, L), the mean of -log P(labels), over all the paths that spell them.

    The softmax is inside. Labels are padded with the blank or with -1. As in the forks, the gradient is that of the
    sum, and so N times that of the mean.

    An item needs a step for each label, and one more between equal neighbours. If it has fewer, it gets no gradient
    and is left out of the mean, with a warning.
    """

    param: CtcLossParameter
    is_loss = True
    labels = (1, 2, 3)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self._gradient: Array = np.zeros(bottom[0].shape, np.float32)
        """That of the latest forward pass, which finds it on the way."""
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param = self.param
        steps, items, classes = self._sizes = transcripts.score_sizes(bottom[0].shape)
        self.check_targets([blob.shape for blob in bottom[1:]], steps, items)
        if param.alphabet_size not in (0, classes):
            raise ShapeError(f"alphabet_size is {param.alphabet_size}, but the scores have {classes} classes")
        if param.time_step > steps:
            raise ShapeError(f"time_step is {param.time_step}, but the scores have only {steps} steps")
        if param.HasField("blank_label") and param.HasField("blank_index") and param.blank_label != param.blank_index:
            raise DefinitionError("blank_label and blank_index are one setting, but they differ")
        self._blank = transcripts.blank_class(param.blank_label or param.blank_index, classes)
        top[0].reshape()

    def check_targets(self, shapes: Sequence[Shape], steps: int, items: int) -> None:
        """Check the shapes of the bottoms after the first."""
        transcripts.check_rows(shapes[0], items)

    def targets(self, *given: Array) -> tuple[Array, Array]:
        """From the bottoms after the first: how many steps each item has, and its row of padded labels."""
        (labels,) = given
        return np.full(len(labels), self.param.time_step or self._sizes[0]), labels

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        logits = bottom[0].data.reshape(self._sizes)
        steps, rows = self.targets(*(blob.data for blob in bottom[1:]))
        durations = _counts(steps, len(logits), "steps")
        labels = transcripts.from_labels(rows, logits.shape[2], self._blank)
        if (self._gradient.shape, self._gradient.dtype) != (logits.shape, logits.dtype):
            self._gradient = np.empty_like(logits)
        costs = ctc(logits, durations, labels, transcripts.lengths(labels), self._blank, self._gradient)
        fits = _steps_needed(labels) <= durations
        self._gradient[np.arange(len(logits))[:, None] >= durations * fits] = 0
        if not fits.all():
            warn(
                f"{self.type} layer '{self.name}' leaves out items whose labels do not fit into their steps. "
                "Each label needs a step, and equal neighbours need one between them."
            )
        top[0].assign(costs[fits].sum() / max(fits.sum(), 1))

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        for blob, wanted in zip(bottom[1:], propagate_down[1:], strict=True):
            if wanted:
                blob.diff[...] = 0
        if propagate_down[0]:
            if self._gradient.shape[:3] != bottom[0].shape[:3] or self._gradient.size != bottom[0].count:
                raise ShapeError("the bottoms have changed shape since the last forward pass")
            np.multiply(self._gradient.reshape(bottom[0].shape), top[0].diff.item(), out=bottom[0].diff)


class WarpCTCLoss(CtcLoss, type="WarpCTCLoss", bottoms=(2, 4)):
    """With two bottoms, this is CtcLoss. With more, the items differ in length, and the labels are (L, N).

    Of three bottoms, the second is an LSTM's continuation flags (T, N): an item ends before its first 0 after step 0.
    Its labels end before the first negative one, and if the blank is class 0, each is raised by 1.

    Of four bottoms, the second has each item's number of steps, and the third its number of labels.
    """

    def check_targets(self, shapes: Sequence[Shape], steps: int, items: int) -> None:
        *sizes, labels = shapes
        if not sizes:
            super().check_targets(shapes, steps, items)
        elif labels[1:2] != (items,) or prod(labels[2:]) != 1:
            raise ShapeError(f"the labels must have a column for each of the {items} items")
        elif len(sizes) == 1 and (sizes[0][:2] != (steps, items) or prod(sizes[0][2:]) != 1):
            raise ShapeError(f"the continuation flags must have shape {(steps, items)}")
        elif len(sizes) == 2 and any(prod(shape) != items for shape in sizes):
            raise ShapeError(f"the second and the third bottom must have a number for each of the {items} items")

    def targets(self, *given: Array) -> tuple[Array, Array]:
        *sizes, columns = given
        if not sizes:
            return super().targets(*given)
        rows = columns.reshape(len(columns), self._sizes[1]).T
        if len(sizes) == 1:
            goes_on = sizes[0].reshape(self._sizes[:2]) != 0
            goes_on[:1] = True
            steps = np.logical_and.accumulate(goes_on).sum(axis=0)
            ended = np.logical_or.accumulate(rows < 0, axis=1)
            rows = rows + (self._blank == 0)
        else:
            steps = sizes[0]
            ended = np.arange(rows.shape[1]) >= _counts(sizes[1], rows.shape[1], "labels")[:, None]
        return steps, np.where(ended, transcripts.PADDING, rows)


def _counts(values: Array, most: int, what: str) -> Whole:
    wrong = values[~((values >= 0) & (values <= most))]
    if wrong.size:
        raise DataError(f"an item is said to have {wrong[0]:g} {what}, which is outside the range 0..{most}")
    return values.ravel().astype(np.int64)


def _steps_needed(labels: transcripts.Transcripts) -> Whole:
    repeats = (labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] != transcripts.PADDING)
    return np.asarray(transcripts.lengths(labels) + repeats.sum(axis=1))
