"""Cross-entropies other than SoftmaxWithLoss."""

from collections.abc import Sequence
from functools import partial
from math import prod

from caffelite.engine import (
    Array,
    Blob,
    Softmax,
    Tensor,
    constant,
    current_graph,
    equal,
    exp,
    gather,
    log,
    maximum,
    sigmoid,
    where,
    with_gradient,
)
from caffelite.errors import DefinitionError, ShapeError, warn
from caffelite.layers.keeping import Keeps
from caffelite.layers.losses.labels import Labels, as_rows, batch_size, normalizer, not_ignored
from caffelite.layers.losses.regression import matched
from caffelite.layers.op_layer import OpLayer
from caffelite.proto import decode_blob, read_binary
from caffelite.proto.caffe_pb2 import BlobProto, InfogainLossParameter, LossParameter

_LEAST_PROBABILITY = 1e-20


def sigmoid_cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    """-t log p - (1 - t) log(1 - p), where p = sigmoid(x), in a form that cannot overflow."""
    return maximum(x, 0) - x * target + log(1 + exp(-abs(x)))


class SigmoidCrossEntropyLoss(OpLayer, type="SigmoidCrossEntropyLoss", bottoms=2, tops=1):
    """The sum of -t log p - (1 - t) log(1 - p), where p = sigmoid(x), by default over the batch size.

    With `balance_classes`, each item's ones are weighted by its share of zeros, and its zeros by its share of ones
    times `negative_weight`. Other targets then do not count.
    """

    param: LossParameter
    is_loss = True
    labels = (1,)
    keeps = Keeps(bottoms=slice(1))

    def value(self, x: Tensor, target: Tensor) -> Tensor:
        target = matched(target, x)
        counted = not_ignored(target, self.param)
        current_graph().check(where(counted, abs(target - 0.5), 0).max(), partial(_check_targets, self.name))
        losses, errors = sigmoid_cross_entropy(x, target), sigmoid(x) - target
        if self.param.balance_classes:
            weights = self._balancing_weights(equal(target, 1) * counted, equal(target, 0) * counted)
            losses, errors = losses * weights, errors * weights
        total = where(counted, losses, 0).sum().reshape()
        total = with_gradient(total, [x], lambda _, dy: [where(counted, errors, 0) * dy])
        return total / normalizer(self.param, counted, x.shape[0], default=LossParameter.BATCH_SIZE)

    def _balancing_weights(self, is_one: Tensor, is_zero: Tensor) -> Tensor:
        within_item = list(range(1, is_one.ndim))
        ones, zeros = is_one.sum(within_item), is_zero.sum(within_item)
        both = maximum(ones + zeros, 1)
        return is_one * (zeros / both) + is_zero * (ones / both * self.param.negative_weight)


def _check_targets(layer: str, from_half: Array) -> None:
    if from_half.item() > 0.501:  # a resized mask may overshoot a little
        warn(
            f"SigmoidCrossEntropyLoss layer '{layer}' has targets outside 0..1, which it cannot learn. "
            "Scale them, or set an ignore_label."
        )


class MultinomialLogisticLoss(OpLayer, type="MultinomialLogisticLoss", bottoms=2, tops=1):
    """The mean of -log p[label], for a bottom of probabilities."""

    is_loss = True
    labels = (1,)

    def value(self, p: Tensor, label: Tensor) -> Tensor:
        p = as_rows(p)
        one_hot = Labels(label, p, 1).one_hot
        chosen = maximum(where(one_hot, p, 0).sum([1]), _LEAST_PROBABILITY)
        total = with_gradient(-log(chosen).sum().reshape(), [p], lambda _, dy: [where(one_hot, -dy / chosen, 0)])
        return total / batch_size(p)


class InfogainLoss(OpLayer, type="InfogainLoss", bottoms=(2, 3), tops=(1, 2)):
    """The mean of -H[label] · log softmax(x). H is a third bottom, or in `source`. A second top is the softmax."""

    param: InfogainLossParameter
    also_reads = ("loss_param",)
    is_loss = True
    labels = (1, 2)
    keeps = Keeps(bottoms=slice(1))

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if len(bottom) == 2:
            if not self.param.source:
                raise DefinitionError("the infogain matrix must be a third bottom, or in the file that source names")
            self._stored = constant(decode_blob(read_binary(self.param.source, BlobProto)).data)
        super().setup(bottom, top)

    def value(self, x: Tensor, label: Tensor, matrix: Tensor | None = None) -> list[Tensor]:
        labels = Labels(label, x, self.param.axis, self.layer_param.loss_param)
        axis, classes, matrix = labels.axis, x.shape[labels.axis], self._stored if matrix is None else matrix
        if matrix.count != classes**2:
            raise ShapeError(f"the infogain matrix must be {classes} x {classes}, but its shape is {matrix.shape}")
        rows = gather(matrix.reshape(classes, classes), label.reshape(label.count))
        rows = rows.reshape(*x.shape[:axis], *x.shape[axis + 1 :], classes)
        gains = where(labels.counted, rows.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1)), 0)
        p = Softmax(axis)(x)
        total = -(gains * log(maximum(p, _LEAST_PROBABILITY))).sum().reshape()
        total = with_gradient(total, [x], lambda _, dy: [(p * gains.sum([axis]) - gains) * dy])
        return [total / normalizer(self.layer_param.loss_param, labels.counted, prod(x.shape[:axis])), p]
