"""R-FCN's online hard example mining: losses that also give each region's share, and the layer that picks by it."""

from caffelite.engine import Tensor, equal, full, positions, truncate, where, without_gradient
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.keeping import Keeps
from caffelite.layers.losses.labels import normalizer
from caffelite.layers.losses.regression import matched, smooth_l1
from caffelite.layers.losses.softmax_loss import SoftmaxWithLoss
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import BoxAnnotatorOHEMParameter, LossParameter


class SoftmaxWithLossOHEM(SoftmaxWithLoss, type="SoftmaxWithLossOHEM", tops=(1, 3)):
    """SoftmaxWithLoss, with a third top in the labels' shape: each position's loss, or 0 if its label is ignored.

    Only the first top takes a gradient.
    """

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        loss, probabilities, losses = super().value(x, label)
        return [loss, without_gradient(probabilities), without_gradient(losses.reshape(*label.shape))]


class SmoothL1LossOHEM(OpLayer, type="SmoothL1LossOHEM", bottoms=(2, 3), tops=(1, 2)):
    """SmoothL1Loss with a sigma of 1, by default over the number of positions. A third bottom multiplies a - b.

    A second top, of shape (N, 1, H, W), has each position's sum over the channels. It takes no gradient.
    """

    param: LossParameter
    is_loss = True
    labels = (2,)
    keeps = Keeps(bottoms=slice(2))

    def value(self, a: Tensor, b: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        d = a - matched(b, a)
        if weights is not None:
            d = d * matched(weights, a)
        losses = smooth_l1(d).reshape(*d.shape, *[1] * (4 - d.ndim)).sum([1])
        divisor = normalizer(self.param, full(losses.shape, 1), batch=d.shape[0])
        return [losses.sum().reshape() / divisor, without_gradient(losses)]


class BoxAnnotatorOHEM(OpLayer, type="BoxAnnotatorOHEM", bottoms=4, tops=2):
    """From regions, their losses, their labels and their box weights: those labels and weights, for the hard regions.

    Each image keeps the `roi_per_img` regions of the highest loss, and the earlier one in a tie. The others get
    `ignore_label`, and weights of 0. There is no gradient.
    """

    param: BoxAnnotatorOHEMParameter
    labels = (0, 1, 2, 3)

    def value(self, regions: Tensor, losses: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
        if not self.param.roi_per_img:
            raise DefinitionError("roi_per_img is missing")
        if not regions.ndim or regions.count != 5 * (count := regions.shape[0]):
            raise ShapeError("each region must be five numbers: image, x1, y1, x2, y2")
        if losses.count != count or labels.count != count or weights.shape[:1] != (count,):
            raise ShapeError(f"each of the {count} regions must have one loss, one label and one row of weights")
        images = truncate(regions.reshape(count, 5)[:, :1])
        kept = _ranks(losses.reshape(count, 1), images) < self.param.roi_per_img
        return [
            without_gradient(where(kept.reshape(*labels.shape), labels, self.param.ignore_label)),
            without_gradient(where(kept.aligned(0, weights.ndim), weights, 0)),
        ]


def _ranks(losses: Tensor, images: Tensor) -> Tensor:
    """From two columns, a vector: for each region, how many of its image's come before it by falling loss."""
    pairs = losses.count, losses.count
    earlier = positions(pairs, 1) < positions(pairs, 0)
    ahead = where(earlier, losses.transpose() >= losses, losses.transpose() > losses)
    return (ahead * equal(images.transpose(), images)).sum(1)
