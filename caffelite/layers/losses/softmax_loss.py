"""The loss for choosing one class."""

from math import prod

import numpy as np

from caffelite.engine import Softmax, Tensor, constant, log, maximum, where, with_gradient
from caffelite.errors import DefinitionError
from caffelite.layers.keeping import Keeps
from caffelite.layers.losses.labels import Labels, normalizer
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import LossParameter

_SMALLEST = float(np.finfo(np.float32).smallest_normal)


def cross_entropy(p: Tensor, one_hot: Tensor, axis: int) -> Tensor:
    """-log p[label], which stays finite where p is 0."""
    return -log(maximum(where(one_hot, p, 0).sum([axis]), _SMALLEST))


class SoftmaxWithLoss(OpLayer, type="SoftmaxWithLoss", bottoms=2, tops=(1, 2)):
    """The mean of -log softmax(x)[label]. A second top receives the probabilities."""

    param: LossParameter
    also_reads = ("softmax_param",)
    is_loss = True
    labels = (1,)
    keeps = Keeps(bottoms=slice(1))

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        labels = Labels(label, x, self.layer_param.softmax_param.axis, self.param)
        p = Softmax(labels.axis)(x)
        losses, errors = cross_entropy(p, labels.one_hot, labels.axis), p - labels.one_hot
        if self.param.weight_by_label_freqs:
            weights = self._class_weights(labels)
            losses, errors = losses * weights, errors * weights
        total = where(labels.counted, losses, 0).sum().reshape()
        divisor = normalizer(self.param, labels.counted, batch=prod(x.shape[: labels.axis]))
        errors = where(labels.counted, errors, 0)
        return [with_gradient(total / divisor, [x], lambda _, weight: [errors * (weight / divisor)]), p]

    def _class_weights(self, labels: Labels) -> Tensor:
        weights, one_hot = self.param.class_weighting, labels.one_hot
        if len(weights) != one_hot.shape[labels.axis]:
            raise DefinitionError(
                f"{one_hot.shape[labels.axis]} classes need as many class_weighting, not {len(weights)}"
            )
        return (one_hot * constant(weights).aligned(labels.axis, one_hot.ndim)).sum([labels.axis])
