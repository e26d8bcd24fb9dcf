"""The loss for choosing one class."""

from math import prod

import numpy as np

from caffelite.engine import Softmax, Tensor, constant, log, maximum, where, with_gradient
from caffelite.errors import DefinitionError
from caffelite.layers.keeping import Keeps
from caffelite.layers.losses.labels import Labels, normalizer
from caffelite.layers.normalization.unit_length import face_norm
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import LossParameter

_SMALLEST = float(np.finfo(np.float32).smallest_normal)


def cross_entropy(p: Tensor, one_hot: Tensor, axis: int) -> Tensor:
    """-log p[label], which stays finite where p is 0."""
    return -log(maximum(where(one_hot, p, 0).sum([axis]), _SMALLEST))


class SoftmaxWithLoss(OpLayer, type="SoftmaxWithLoss", bottoms=2, tops=(1, 2)):
    """The mean of -log softmax(x)[label]. A second top receives the probabilities.

    A `normalize_type` of "L1" or "L2" puts the face forks' Normalize in the softmax's place. As in those forks, the
    gradient is still the probabilities less the one-hot label.
    """

    param: LossParameter
    also_reads = ("softmax_param",)
    is_loss = True
    labels = (1,)
    keeps = Keeps(bottoms=slice(1))

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        """The loss, the probabilities and each position's loss, of which a layer has as many as it has tops."""
        labels = Labels(label, x, self.layer_param.softmax_param.axis, self.param)
        p = self._probabilities(x, labels.axis)
        losses, errors = cross_entropy(p, labels.one_hot, labels.axis), p - labels.one_hot
        if self.param.weight_by_label_freqs:
            weights = self._class_weights(labels)
            losses, errors = losses * weights, errors * weights
        losses = where(labels.counted, losses, 0)
        divisor = normalizer(self.param, labels.counted, batch=prod(x.shape[: labels.axis]))
        errors = where(labels.counted, errors, 0)
        loss = with_gradient(losses.sum().reshape() / divisor, [x], lambda _, weight: [errors * (weight / divisor)])
        return [loss, p, losses]

    def _probabilities(self, x: Tensor, axis: int) -> Tensor:
        kind = self.layer_param.softmax_param.normalize_type
        if kind not in ("Softmax", "L1", "L2"):
            raise DefinitionError(f'normalize_type must be "Softmax", "L1" or "L2", not "{kind}"')
        return Softmax(axis)(x) if kind == "Softmax" else x / face_norm(x, axis, kind)

    def _class_weights(self, labels: Labels) -> Tensor:
        weights, one_hot = self.param.class_weighting, labels.one_hot
        if len(weights) != one_hot.shape[labels.axis]:
            raise DefinitionError(
                f"{one_hot.shape[labels.axis]} classes need as many class_weighting, not {len(weights)}"
            )
        return (one_hot * constant(weights).aligned(labels.axis, one_hot.ndim)).sum([labels.axis])
