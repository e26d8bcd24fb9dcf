from math import prod

import numpy as np
import pytest

from caffelite.engine import Blob
from caffelite.proto import write_binary
from caffelite.testing import NORMALIZATION, assert_close
from tests.layers.harness import Alone, Case, Differentiable, Suite


def labelled(*shape, axis=1):
    """Scores of this shape, and a label for each position."""
    return [shape, np.random.default_rng(1).integers(shape[axis], size=np.delete(shape, axis))]


def counted_rows(scores, labels, axis, param):
    """The (scores, label) of each position whose label is not ignored."""
    rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])
    ignored = param.ignore_label if param.HasField("ignore_label") else None
    return [(row, int(label)) for row, label in zip(rows, labels.flat, strict=True) if int(label) != ignored]


ROWS, MAPS = labelled(6, 10), labelled(2, 3, 4, 5)
MODES = "FULL", "VALID", "BATCH_SIZE", "NONE"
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
        **{m: Case(MAPS, f"ignore_label: 1 normalization: {m}") for m in MODES},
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


class TestL1Loss(Differentiable):
    type, field, tolerance = "L1Loss", "l1_loss_param", NORMALIZATION
    flow = np.arange(60).reshape(2, 2, 3, 5) * 7 % 9 / 2 - 2.25  # clear of the kinks
    sparse = np.where(np.arange(60).reshape(flow.shape) % 7, 0, np.nan)
    cases = {
        "plain": Case([flow, np.zeros((2, 30))]),
        "one bottom": Case(flow.ravel()),
        "plateau": Case(flow, "plateau: 1"),
        "unknown targets": Case([flow, sparse], "normalize_by_num_entries: true"),
        "end point error": Case([flow, sparse], "l2_per_location: true"),
        "prescaled": Case(flow, "l2_per_location: true l2_prescale_by_channels: true plateau: 1 epsilon: 0"),
        "nothing known": Case([flow, sparse * np.nan], "normalize_by_num_entries: true", smooth=False),
    }
    mistakes = {
        "same number of elements": Case([(2, 3), (2, 4)]),
        "and channels": Case((3,), "l2_per_location: true"),
        "epsilon must not be negative": Case(flow, "l2_per_location: true epsilon: -1"),
    }

    def reference(self, layer, a, b=None):
        param, d = layer.param, a if b is None else a - b.reshape(a.shape)
        divisor = (~np.isnan(d)).sum() / d.shape[1] if param.normalize_by_num_entries else len(d)
        sizes = abs(np.nan_to_num(d))
        if not param.l2_per_location:
            return sizes[sizes >= param.plateau].sum() / (divisor or 1)
        squares = (sizes**2).sum(1) / (d.shape[1] if param.l2_prescale_by_channels else 1)
        return np.sqrt(squares * (squares >= param.plateau**2) + param.epsilon).sum() / (divisor or 1)

    def test_equal_values_have_no_slope(self):
        for settings in "", "l2_per_location: true epsilon: 0":
            run = self.build(Case([self.flow, self.flow], settings))
            run.forward()
            assert not np.any(run.backward(1))

    def test_without_flownets_settings_a_nan_shows(self):
        assert np.isnan(Alone('type: "L1Loss"', [self.sparse, self.flow]).forward()[0])


class TestSigmoidCrossEntropyLoss(Differentiable):
    type, field, tolerance = "SigmoidCrossEntropyLoss", "loss_param", NORMALIZATION
    cases = {
        "soft targets": Case([(3, 4, 5), np.linspace(0, 1, 60).reshape(3, 20)]),
        **{m: Case([(2, 2), np.array([[1, -1], [0, 1]])], f"ignore_label: -1 normalization: {m}") for m in MODES},
        "huge logits": Case([np.array([[500, -500, 500]]), np.array([[0, 1, 1]])], smooth=False),
    }
    mistakes = {"same number of elements": Case([(2, 3), (2, 4)])}

    def reference(self, layer, x, t):
        param, costs = layer.param, (np.logaddexp(0, x.ravel()) - x.ravel() * t.ravel())[t.ravel() != -1]
        sizes = {param.FULL: x.size, param.VALID: costs.size, param.NONE: 1} if param.HasField("normalization") else {}
        return costs.sum() / max(sizes.get(param.normalization, len(x)), 1)


class TestBalancedSigmoidCrossEntropyLoss(Differentiable):
    type, field, tolerance = "SigmoidCrossEntropyLoss", "loss_param", NORMALIZATION
    EDGES = np.random.default_rng(2).choice([0, 0, 0, 0.4, 1], (3, 1, 4, 5))
    cases = {
        "HED": Case([EDGES.shape, EDGES.round()], "balance_classes: true"),
        "RCF": Case([EDGES.shape, EDGES], "balance_classes: true negative_weight: 1.1"),
        "one class or none": Case([(3, 2), np.array([[0, 0], [1, 1], [0.5, 0.5]])], "balance_classes: true"),
        "ignored label": Case([(1, 4), np.array([[1, 255, 0, 0]])], "balance_classes: true ignore_label: 255"),
    }
    mistakes = TestSigmoidCrossEntropyLoss.mistakes

    def reference(self, layer, x, t):
        total = 0
        for scores, targets in zip(x, t, strict=True):
            of_ones, of_zeros = np.logaddexp(0, -scores[targets == 1]), np.logaddexp(0, scores[targets == 0])
            share = len(of_ones) / max(len(of_ones) + len(of_zeros), 1)
            total += (1 - share) * of_ones.sum() + layer.param.negative_weight * share * of_zeros.sum()
        return total / max(len(x), 1)


class TestMultinomialLogisticLoss(Differentiable):
    type, tolerance = "MultinomialLogisticLoss", NORMALIZATION
    cases = {
        "rows": Case([np.linspace(0.2, 1, 60).reshape(6, 10, 1, 1), ROWS[1]]),
        "impossible": Case([np.array([[1, 0]]), np.array([1])], smooth=False),
    }
    mistakes = BAD_LABELS

    def reference(self, layer, p, labels):
        return sum(-np.log(max(row.flat[int(n)], 1e-20)) for row, n in zip(p, labels, strict=True)) / max(len(p), 1)


class TestInfogainLoss(Differentiable):
    type, field, tolerance = "InfogainLoss", "infogain_loss_param", NORMALIZATION
    cases = {
        "rows": Case([*ROWS, (1, 1, 10, 10)], tops=2),
        "maps, ignored label": Case([*MAPS, (3, 3)], more="loss_param { ignore_label: 1 }"),
        "ignored label out of range": Case([(2, 3), np.array([255, 1]), (9,)], more="loss_param { ignore_label: 255 }"),
        "last axis": Case([*labelled(2, 3, 5, axis=2), (5, 5)], "axis: 2"),
    }
    mistakes = {"must be 10 x 10": Case([*ROWS, (9, 9)]), "third bottom": Case(ROWS)}
    test_the_batch_may_change_and_be_empty = test_an_empty_batch_adds_nothing_to_the_parameters = None  # H has no batch

    def reference(self, layer, x, labels, matrix):
        axis = layer.param.axis
        logs = x - np.logaddexp.reduce(x, axis, keepdims=True)
        rows = counted_rows(logs, labels, axis, layer.layer_param.loss_param)
        return [np.mean([-matrix.reshape(len(row), -1)[label] @ row for row, label in rows]), np.exp(logs)]

    def test_the_matrix_may_be_in_a_file(self, tmp_path):
        matrix = Blob(1, 1, 10, 10)
        matrix.data[...] = np.arange(100).reshape(10, 10)
        write_binary(tmp_path / "h", matrix.to_proto())
        run = self.build(Case(ROWS, f'source: "{(tmp_path / "h").as_posix()}"'))
        assert_close(run.forward()[0], self.reference(run.layer, *run.inputs(), matrix.data)[0], self.tolerance)


class TestHingeLoss(Differentiable):
    type, field, tolerance = "HingeLoss", "hinge_loss_param", NORMALIZATION
    scores = np.arange(60).reshape(6, 5, 2) * 7 % 9 / 2 - 2.25  # clear of the kinks at -1 and 1
    cases = {"L1": Case([scores, ROWS[1]]), "L2": Case([scores, ROWS[1]], "norm: L2")}
    mistakes = BAD_LABELS

    def reference(self, layer, x, labels):
        signs = np.where(np.arange(10) == labels[:, None], 1, -1)
        return (np.maximum(1 - signs * x.reshape(-1, 10), 0) ** layer.param.norm).sum() / max(len(x), 1)


class TestContrastiveLoss(Differentiable):
    type, field, tolerance = "ContrastiveLoss", "contrastive_loss_param", NORMALIZATION
    pairs = [(9, 3, 1, 1), (9, 3, 1, 1), np.arange(9) % 3]
    cases = {"default": Case(pairs, "margin: 3"), "legacy": Case(pairs, "margin: 5 legacy_version: true")}
    mistakes = {"each of the 2 pairs": Case([(2, 3), (2, 3), (3,)])}

    def reference(self, layer, a, b, similar):
        squared, margin = ((a - b) ** 2).sum((1, 2, 3)), layer.param.margin
        apart = (margin - squared).clip(0) if layer.param.legacy_version else (margin - squared**0.5).clip(0) ** 2
        return np.where(similar, squared, apart).sum() / (2 * max(len(a), 1))

    def test_a_dissimilar_pair_that_coincides_has_a_gradient_of_zero(self):
        run = self.build(Case([np.ones((1, 2)), np.ones((1, 2)), np.zeros(1)]))
        assert run.forward()[0] == 0.5
        assert not run.backward(1)[0].any()


class TestSegAccuracy(Suite):
    type, field, tolerance = "SegAccuracy", "seg_accuracy_param", NORMALIZATION
    MASKS = np.random.default_rng(3).integers(4, size=(2, 1, 5, 7))
    cases = {
        "maps": Case([(2, 4, 5, 7), MASKS]),
        "classes that do not occur": Case([(1, 21, 1, 3), MASKS[:1, :, :1, :3]]),
        "two ignored labels": Case([(2, 3, 5, 7), np.where(MASKS == 3, 255, MASKS)], "ignore_label: [1, 255]"),
        "all ignored": Case([(2, 3, 5, 7), np.full_like(MASKS, 9)], "ignore_label: 9"),
        "ties": Case([np.random.default_rng(4).integers(2, size=(2, 4, 5, 7)), MASKS]),
    }
    mistakes = {
        "label 3 is outside the range 0..2": Case([(2, 3, 5, 7), MASKS]),
        r"masks of shape \(2, 1, 7, 5\)": Case([(2, 4, 7, 5), MASKS]),
    }

    def reference(self, layer, x, masks):
        classes = x.shape[1]
        confusion = np.zeros((classes, classes))
        for row, label in zip(np.moveaxis(x, 1, -1).reshape(-1, classes), masks.flat, strict=True):
            if label not in list(layer.param.ignore_label):
                confusion[int(label), max(zip(row, range(classes), strict=True))[1]] += 1
        hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        recalls = [hit / count for hit, count in zip(hits, true, strict=True) if count]
        ious = [hit / union if union else 1 for hit, union in zip(hits, true + predicted - hits, strict=True)]
        return np.reshape([hits.sum() / max(true.sum(), 1), np.mean(recalls or 0), np.mean(ious)], (1, 1, 1, 3))

    def test_without_reset_the_passes_add_up_and_can_be_resumed(self):
        case = Case([(2, 4, 5, 7), self.MASKS], "reset: false")
        run, resumed = self.build(case), self.build(case)
        x, masks = run.inputs()
        run.forward()
        resumed.layer.load_state(run.layer.save_state())
        expected = self.reference(run.layer, np.concatenate([x, -x]), np.concatenate([masks, masks]))
        for each in run, resumed:
            each.bottom[0].data[...] = -x
            assert_close(each.forward()[0], expected, NORMALIZATION)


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


def test_accuracy_can_rank_the_lowest_scores_first():
    distances = np.array([[1, 2, 3], [3, 1, 2], [2, 2, 3], [3, 2, 1]])
    run = Alone('type: "Accuracy" accuracy_param { min_is_better: true }', [distances, np.array([0, 1, 0, 0])])
    assert run.forward() == [0.5]


@pytest.mark.parametrize(("kind", "p"), [("L1", [3 / 7, 4 / 7]), ("L2", [0.6, 0.8])])
def test_a_norm_can_take_the_place_of_the_softmax(kind, p):
    settings, x = f'softmax_param {{ normalize_type: "{kind}" }}', np.array([[3, 4]])
    run = Alone(f'type: "SoftmaxWithLoss" {settings}', [x, np.array([1])])
    assert_close(run.forward()[0], -np.log(p[1]), NORMALIZATION)
    assert_close(run.backward(1)[0], [[p[0], p[1] - 1]], NORMALIZATION)
    assert_close(Alone(f'type: "Normalize" {settings}', x).forward()[0], np.reshape(p, (1, 2, 1, 1)), NORMALIZATION)
