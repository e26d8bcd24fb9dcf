"""Metric learning from all of a batch's pairs."""

from math import inf, prod

from caffelite.engine import Tensor, equal, exp, log, maximum, positions, sqrt, where, without_gradient
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import LiftedStructSimilaritySoftmaxLossParameter


class LiftedStructureLoss(OpLayer, type="LiftedStructSimilaritySoftmaxLoss", bottoms=2, tops=1):
    """The lifted structured loss of Song et al. (2016), from features and labels.

    For each pair (i, j) with one label, J = D(i, j) + log Σ exp(`margin` - D), where D is a distance and the sum is
    over i's and j's pairs with other labels. The loss is the mean of max(0, J)² / 2, or 0 without pairs of both kinds.
    """

    param: LiftedStructSimilaritySoftmaxLossParameter
    is_loss = True
    labels = (1,)

    def value(self, features: Tensor, label: Tensor) -> Tensor:
        batch = label.count
        if features.shape[:1] != (batch,):
            raise ShapeError("there must be one label for each item")
        distances = _distances(features.reshape(batch, prod(features.shape[1:])))
        alike = equal(label.reshape(batch, 1), label.reshape(1, batch))
        pairs = alike * (positions(alike.shape, 0) < positions(alike.shape, 1))

        nearest = without_gradient(where(alike, inf, distances).min([1]))  # which keeps the exponentials in range
        sums = where(alike, 0, exp(where(alike, 0, nearest - distances))).sum([1])
        has_others = sums > 0
        own = where(has_others, log(where(has_others, sums, 1)) - nearest, 0)
        larger = without_gradient(maximum(own, own.transpose(1, 0)))
        both = larger + log(exp(own - larger) + exp(own.transpose(1, 0) - larger))

        hinge = where(pairs * has_others, maximum(distances + both + self.param.margin, 0), 0)
        return ((hinge * hinge).sum() / (2 * maximum(pairs.sum(), 1))).reshape()


def _distances(rows: Tensor) -> Tensor:
    """Between each two rows. Where one is 0, so is its gradient."""
    differences = rows[:, None] - rows[None]
    squares = (differences * differences).sum(2)
    together = squares <= 0
    return where(together, 0, sqrt(where(together, 1, squares)))
