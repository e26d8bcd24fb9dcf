"""Losses on the distance between two blobs."""

from caffelite.engine import Tensor, with_gradient
from caffelite.errors import ShapeError
from caffelite.layers.losses.labels import batch_size
from caffelite.layers.op_layer import OpLayer


def matched(target: Tensor, x: Tensor) -> Tensor:
    """The target in x's shape. Only the size of the batch and of an item must agree."""
    if not x.ndim or target.shape[:1] != x.shape[:1] or target.count != x.count:
        raise ShapeError("the bottoms must have the same batch size and the same number of elements")
    return target.reshape(*x.shape)


class EuclideanLoss(OpLayer, type="EuclideanLoss", bottoms=2, tops=1):
    """The sum of (a - b)² over twice the batch size."""

    is_loss = True

    def value(self, a: Tensor, b: Tensor) -> Tensor:
        error = a - matched(b, a)
        batch = batch_size(a)
        return with_gradient((error * error).sum().reshape() / batch / 2, [error], lambda _, dy: [error * (dy / batch)])
