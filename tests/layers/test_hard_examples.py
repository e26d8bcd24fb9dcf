"""R-FCN's online hard example mining."""

import numpy as np

from caffelite.testing import NORMALIZATION
from tests.layers.harness import Case, Differentiable, Suite
from tests.layers.test_losses import MAPS, ROWS

FIXED = "normalization: PRE_FIXED pre_fixed_normalizer: 128"


class PerPosition(Differentiable):
    field, tolerance = "loss_param", NORMALIZATION

    def test_only_the_loss_takes_a_gradient(self):
        run = self.build(self.cases["all tops"])
        tops = run.forward()
        dx, *_ = run.backward(0, *map(np.ones_like, tops[1:]))
        assert not dx.any()


class TestSoftmaxWithLossOHEM(PerPosition):
    type = "SoftmaxWithLossOHEM"
    cases = {
        "fixed divisor": Case(ROWS, FIXED),
        "all tops": Case(MAPS, "ignore_label: 1", tops=3, smooth=False),
        "regions": Case([(6, 10, 1, 1), ROWS[1].reshape(6, 1, 1, 1)], tops=3, smooth=False),
    }
    mistakes = {"1 to 3 top": Case(ROWS, tops=4)}

    def reference(self, layer, x, labels):
        param, logs = layer.param, x - np.logaddexp.reduce(x, 1, keepdims=True)
        losses = -np.take_along_axis(logs, labels.astype(int).reshape(len(x), 1, *x.shape[2:]), 1).reshape(labels.shape)
        counted = labels != (param.ignore_label if param.HasField("ignore_label") else -1)
        divisor = 128 if param.normalization == param.PRE_FIXED else counted.sum()
        return [losses[counted].sum() / divisor, np.exp(logs), losses * counted]


class TestSmoothL1LossOHEM(PerPosition):
    type = "SmoothL1LossOHEM"
    maps = [(2, 4, 3, 5)] * 2
    cases = {
        "fixed divisor": Case([(6, 8, 1, 1), (6, 8), np.arange(48).reshape(6, 8) % 3 / 2], FIXED),
        "all tops": Case(maps, tops=2, smooth=False),
        "rows": Case([(6, 8)] * 3, tops=2, smooth=False),
        "by item": Case(maps, "normalization: BATCH_SIZE"),
        "undivided": Case(maps, "normalization: NONE"),
        "a fixed divisor below 1": Case(maps, "normalization: PRE_FIXED pre_fixed_normalizer: 0"),
    }
    mistakes = {"same number of elements": Case([(2, 4), (2, 4), (2, 1)])}

    def reference(self, layer, a, b, weights=None):
        param, d = layer.param, abs(a - b.reshape(a.shape)) * (1 if weights is None else abs(weights).reshape(a.shape))
        losses = np.where(d < 1, d * d / 2, d - 0.5).sum(1).reshape(len(a), 1, *(a.shape[2:] or (1, 1)))
        divisors = {param.PRE_FIXED: param.pre_fixed_normalizer, param.BATCH_SIZE: len(a), param.NONE: 1}
        return [losses.sum() / max(divisors.get(param.normalization, losses.size), 1), losses]


def regions(images):
    return np.column_stack([images, np.ones((len(images), 4))])


class TestBoxAnnotatorOHEM(Suite):
    type, field = "BoxAnnotatorOHEM", "box_annotator_ohem_param"
    tied = [regions([1, 0, 1, 1, 0, 1]), np.array([2, 2, 3, 2, 1, 2]), np.arange(6), (6, 8)]
    cases = {
        "mixed images": Case(
            [regions(np.arange(41) % 3), (41, 1, 1, 1), (41, 1, 1, 1), (41, 8, 1, 1)], "roi_per_img: 4", tops=2
        ),
        "ties": Case(tied, "roi_per_img: 2 ignore_label: 255", tops=2),
        "room for all": Case(tied, "roi_per_img: 128", tops=2),
    }
    mistakes = {
        "roi_per_img is missing": Case(tied, tops=2),
        "five numbers": Case([(6, 4), *tied[1:]], "roi_per_img: 2", tops=2),
        "each of the 6 regions": Case([*tied[:3], (5, 8)], "roi_per_img: 2", tops=2),
    }

    def reference(self, layer, rois, losses, labels, weights):
        kept_labels, kept_weights = np.full_like(labels, layer.param.ignore_label), np.zeros_like(weights)
        for image in set(rois[:, 0]):
            own = sorted(np.flatnonzero(rois[:, 0] == image), key=lambda n: -losses.flat[n])
            for n in own[: layer.param.roi_per_img]:
                kept_labels[n], kept_weights[n] = labels[n], weights[n]
        return [kept_labels, kept_weights]
