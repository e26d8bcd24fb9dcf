"""Class labels, as losses and scores see them."""

from functools import partial
from math import prod

import numpy as np

from caffelite.engine import (
    Array,
    Tensor,
    canonical_axis,
    constant,
    current_graph,
    equal,
    full,
    maximum,
    positions,
    truncate,
)
from caffelite.errors import DataError, ShapeError
from caffelite.proto.caffe_pb2 import AccuracyParameter, LossParameter

Ignoring = LossParameter | AccuracyParameter
_NOTHING = LossParameter()


class Labels:
    """One label for each position of `scores` outside its class axis. Labels that are out of range stop the pass."""

    def __init__(self, labels: Tensor, scores: Tensor, axis: int, param: Ignoring = _NOTHING) -> None:
        self.axis = axis = canonical_axis(axis, scores.shape)
        shape, classes = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :]), scores.shape[axis]
        if labels.count != prod(shape):
            raise ShapeError(
                f"with {classes} classes on axis {axis} there must be {prod(shape)} labels, not {labels.count}"
            )
        ignored = param.ignore_label if param.HasField("ignore_label") else None
        current_graph().check(labels, partial(_check_range, ignored), classes)
        labels = labels.reshape(*shape)
        self.counted = not_ignored(labels, param)
        self.one_hot = equal(positions(scores.shape, axis), truncate(labels)) * self.counted


def not_ignored(labels: Tensor, param: Ignoring) -> Tensor:
    """1 at each position whose label counts."""
    return 1 - equal(truncate(labels), param.ignore_label) if param.HasField("ignore_label") else full(labels.shape, 1)


def as_rows(x: Tensor) -> Tensor:
    """Each item of the batch as one row."""
    if not x.ndim:
        raise ShapeError("the first bottom must have a batch axis")
    return x.reshape(x.shape[0], prod(x.shape[1:]))


def batch_size(x: Tensor) -> Tensor:
    """To divide by, and so at least 1."""
    return constant(max(x.shape[0], 1))


def _check_range(ignored: int | None, classes: int, labels: Array) -> None:
    # On a batch of labels, argmin and argmax are much quicker than min and max.
    if labels.size and not (labels.item(labels.argmin()) >= 0 and labels.item(labels.argmax()) < classes):
        whole = np.trunc(labels)
        wrong = labels[~((whole >= 0) & (whole < classes) | (whole == ignored))]
        if wrong.size:
            raise DataError(f"label {wrong[0]:g} is outside the range 0..{classes - 1} of its {classes} classes")


def normalization_of(param: LossParameter, default: int = LossParameter.VALID) -> int:
    if param.HasField("normalization"):
        return param.normalization
    if param.HasField("normalize"):
        return LossParameter.VALID if param.normalize else LossParameter.BATCH_SIZE
    return default


def normalizer(param: LossParameter, counted: Tensor, batch: int, default: int = LossParameter.VALID) -> Tensor:
    """What a loss that is summed over the `counted` positions is divided by."""
    mode = normalization_of(param, default)
    if mode == LossParameter.VALID and param.HasField("ignore_label"):
        return maximum(counted.sum().reshape(), 1)
    if mode == LossParameter.PRE_FIXED:
        return constant(max(1, param.pre_fixed_normalizer))
    sizes: dict[int, int] = {LossParameter.BATCH_SIZE: batch, LossParameter.NONE: 1}
    return constant(max(sizes.get(mode, counted.count), 1))
