from math import prod

import numpy as np

from caffelite.testing import NORMALIZATION
from tests.layers.harness import Case, Differentiable, Suite


def labelled(*shape, axis=1):
    """Scores of this shape, and a label for each position."""
    return [shape, np.random.default_rng(1).integers(shape[axis], size=np.delete(shape, axis))]


def counted_rows(scores, labels, axis, param):
    """The (scores, label) of each position whose label is not ignored."""
    rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])
    ignored = param.ignore_label if param.HasField("ignore_label") else None
    return [(row, int(label)) for row, label in zip(rows, labels.flat, strict=True) if int(label) != ignored]


ROWS, MAPS = labelled(6, 10), labelled(2, 3, 4, 5)
BAD_LABELS = {
    "there must be 2 labels, not 3": Case([(2, 3), np.zeros(3)]),
    "takes 2 bottom": Case((2, 3)),
    **{f"label {bad} is outside the range 0..2": Case([(2, 3), np.array([0, bad])]) for bad in (3, -1, np.nan, np.inf)},
}


class TestSoftmaxWithLoss(Differentiable):
    type, field, tolerance = "SoftmaxWithLoss", "loss_param", NORMALIZATION
    cases = {
        "rows": Case(ROWS),
        "many classes, probabilities": Case(labelled(3, 101), tops=2),
        "maps": Case(MAPS),
        "last axis": Case(labelled(2, 3, 5, axis=2), "normalization: BATCH_SIZE", more="softmax_param { axis: -1 }"),
        **{m: Case(MAPS, f"ignore_label: 1 normalization: {m}") for m in ("FULL", "VALID", "BATCH_SIZE", "NONE")},
        **{f"normalize {flag}": Case(MAPS, f"ignore_label: 1 normalize: {flag}") for flag in ("true", "false")},
        "ignored label out of range": Case([(3, 4), np.array([255, 1, 3])], "ignore_label: 255"),
        "all ignored": Case([(2, 4), np.array([-1, -1])], "ignore_label: -1"),
        "fractional labels": Case([(2, 4), np.array([0.9, 3.5])]),
        "hopeless": Case([np.array([[500, -500]]), np.array([1])], smooth=False),
    }
    mistakes = BAD_LABELS

    def reference(self, layer, x, labels):
        param, axis = layer.param, layer.layer_param.softmax_param.axis
        p = np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))
        losses = [-np.log(max(row[label], 2.0**-126)) for row, label in counted_rows(p, labels, axis, param)]
        mode = param.BATCH_SIZE if param.HasField("normalize") and not param.normalize else param.normalization
        sizes = {param.FULL: labels.size, param.VALID: len(losses), param.BATCH_SIZE: prod(x.shape[:axis])}
        return [sum(losses) / max(sizes.get(mode, 1), 1), p]


class TestEuclideanLoss(Differentiable):
    type, tolerance = "EuclideanLoss", NORMALIZATION
    cases = {
        "images": Case([(2, 3, 4, 5)] * 2),
        "one axis against two": Case([(7, 1), (7,)]),
        "items of other shapes": Case([(3, 2, 9), (3, 18)]),
    }
    mistakes = {"same batch size": Case([(2, 3), (3, 2)]), "same number of elements": Case([(2, 3), (2, 4)])}

    def reference(self, layer, a, b):
        return ((a.ravel() - b.ravel()) ** 2).sum() / (2 * max(len(a), 1))


class TestAccuracy(Suite):
    type, field = "Accuracy", "accuracy_param"
    cases = {
        "rows": Case(labelled(50, 3)),
        "top 5, by class": Case(labelled(9, 19), "top_k: 5", tops=2),
        "maps, ignored label": Case(MAPS, "ignore_label: 1", tops=2),
        "last axis": Case(labelled(4, 5, 3, axis=2), "axis: -1"),
        "all ignored": Case([(2, 4), np.array([9, 9])], "ignore_label: 9"),
        "ties": Case([np.array([[0, 0, 0], [1, 1, 0], [1, 0, 0]]), np.array([2, 0, 0])]),
        "ties within the top 2": Case([np.array([[0, 0, 0], [1, 1, 0]]), np.array([0, 1])], "top_k: 2"),
    }
    mistakes = BAD_LABELS | {f"classes, 10, not {k}": Case(ROWS, f"top_k: {k}") for k in (0, 11)}

    def reference(self, layer, x, labels):
        param = layer.param
        hits, seen = np.zeros((2, x.shape[param.axis]))
        for row, label in counted_rows(x, labels, param.axis, param):
            hits[label] += (row >= row[label]).sum() <= param.top_k
            seen[label] += 1
        return [hits.sum() / max(seen.sum(), 1), hits / np.maximum(seen, 1)]
