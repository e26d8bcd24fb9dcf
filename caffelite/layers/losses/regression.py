"""Losses on the distance between two blobs."""

from caffelite.engine import Tensor, constant, equal, maximum, sqrt, where, with_gradient
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.losses.labels import batch_size
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import L1LossParameter, SmoothL1LossParameter

_LEAST_SQUARE = 1e-36  # a smaller sum counts as 0, where the root has no slope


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


class L1Loss(OpLayer, type="L1Loss", bottoms=(1, 2), tops=1):
    """The sum of |d| over the batch size, where d = a - b. A single bottom is d itself.

    With an `l1_loss_param`, even an empty one, it is FlowNet's layer, in which a d that is NaN counts as 0.
    """

    param: L1LossParameter
    is_loss = True
    keeps = Keeps(bottoms=ALL)

    def value(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        param = self.param
        by_pixel = param.l2_per_location or param.normalize_by_num_entries
        if a.ndim < (2 if by_pixel else 1):
            raise ShapeError(f"the first bottom must have a batch axis{' and channels' if by_pixel else ''}")
        d = a if b is None else a - matched(b, a)
        known = equal(d, d)
        if self.layer_param.HasField("l1_loss_param"):
            d = where(known, d, 0)
        terms = self._lengths(d) if param.l2_per_location else where(abs(d) < param.plateau, 0, abs(d))
        if param.normalize_by_num_entries:
            return terms.sum().reshape() * constant(d.shape[1]) / maximum(known.sum().reshape(), 1)
        return terms.sum().reshape() / batch_size(a)

    def _lengths(self, d: Tensor) -> Tensor:
        """The length of each pixel's vector."""
        param = self.param
        if not param.epsilon >= 0:
            raise DefinitionError(f"epsilon must not be negative, but is {param.epsilon:g}")
        squares = (d * d).mean([1]) if param.l2_prescale_by_channels else (d * d).sum([1])
        flat = squares < max(max(param.plateau, 0) ** 2, _LEAST_SQUARE)
        return sqrt(where(flat, 0, squares) + param.epsilon)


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
