"""Losses that are content once a margin is kept."""

from caffelite.engine import Tensor, equal, maximum, sqrt, truncate, where, with_gradient
from caffelite.errors import ShapeError
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.losses.labels import Labels, as_rows, batch_size
from caffelite.layers.losses.regression import matched
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ContrastiveLossParameter, HingeLossParameter


class HingeLoss(OpLayer, type="HingeLoss", bottoms=2, tops=1):
    """The sum of max(0, 1 - t x) or of its square, over the batch size. t is 1 for the label's class, and else -1."""

    param: HingeLossParameter
    is_loss = True
    labels = (1,)
    keeps = Keeps(bottoms=ALL)

    def value(self, x: Tensor, label: Tensor) -> Tensor:
        x = as_rows(x)
        shortfall = maximum(1 + where(Labels(label, x, 1).one_hot, -x, x), 0)
        cost = shortfall * shortfall if self.param.norm == HingeLossParameter.L2 else shortfall
        return cost.sum().reshape() / batch_size(x)


class ContrastiveLoss(OpLayer, type="ContrastiveLoss", bottoms=3, tops=1):
    """Half the mean of d² for similar pairs and of max(margin - d, 0)² for the others, where d = |a - b|."""

    param: ContrastiveLossParameter
    is_loss = True
    labels = (2,)
    keeps = Keeps(bottoms=slice(2))

    def value(self, a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
        difference = as_rows(a - matched(b, a))
        if similar.count != a.shape[0]:
            raise ShapeError(f"there must be a label for each of the {a.shape[0]} pairs, not {similar.count} labels")
        apart, squared = equal(truncate(similar.reshape(similar.count, 1)), 0), (difference * difference).sum([1])
        if self.param.legacy_version:
            cost = maximum(self.param.margin - squared, 0)
            push = cost > 0
        else:
            shortfall = maximum(self.param.margin - sqrt(squared), 0)
            cost, push = shortfall * shortfall, shortfall / (sqrt(squared) + 1e-4)  # finite for a pair that coincides
        loss, slope = where(apart, cost, squared).sum().reshape() / 2, where(apart, -push, 1)
        return with_gradient(loss, [difference], lambda _, dy: [difference * (slope * dy)]) / batch_size(a)
