"""Losses on the distance between two blobs."""

from caffelite.engine import Tensor, where, with_gradient
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.losses.labels import batch_size
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import SmoothL1LossParameter


def matched(target: Tensor, x: Tensor) -> Tensor:
    """The target in x's shape. Only the size of the batch and of an item must agree."""
    if not x.ndim or target.shape[:1] != x.shape[:1] or target.count != x.count:
        raise ShapeError("the bottoms must have the same batch size and the same number of elements")
    return target.reshape(*x.shape)


def smooth_l1(d: Tensor, s: float = 1) -> Tensor:
    """s d² / 2 where |d| < 1 / s, and |d| - 1 / 2s elsewhere."""
    return where(abs(d) < 1 / s, d * d * (s / 2), abs(d) - 0.5 / s)


class EuclideanLoss(OpLayer, type="EuclideanLoss", bottoms=2, tops=1):
    """The sum of (a - b)² over twice the batch size."""

    is_loss = True
    keeps = Keeps(bottoms=ALL)

    def value(self, a: Tensor, b: Tensor) -> Tensor:
        error = a - matched(b, a)
        batch = batch_size(a)
        return with_gradient((error * error).sum().reshape() / batch / 2, [error], lambda _, dy: [error * (dy / batch)])


class SmoothL1Loss(OpLayer, type="SmoothL1Loss", bottoms=(2, 4), tops=1):
    """With d = a - b and s = sigma², the sum of s d² / 2 where |d| < 1 / s and |d| - 1 / 2s elsewhere, per item.

    A third bottom multiplies each d, and a fourth each term of the sum.
    """

    param: SmoothL1LossParameter
    is_loss = True
    labels = (2, 3)
    keeps = Keeps(bottoms=slice(2))

    def value(self, a: Tensor, b: Tensor, inside: Tensor | None = None, outside: Tensor | None = None) -> Tensor:
        if not (s := self.param.sigma**2) > 0:
            raise DefinitionError("sigma must not be 0")
        d = a - matched(b, a)
        if inside is not None:
            d = d * matched(inside, a)
        terms = smooth_l1(d, s)
        if outside is not None:
            terms = terms * matched(outside, a)
        return terms.sum().reshape() / batch_size(a)
