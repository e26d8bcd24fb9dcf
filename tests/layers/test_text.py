"""CTC's losses, its decoder and its accuracy."""

from functools import cache
from itertools import groupby, product

import numpy as np
import pytest

import caffelite
from caffelite.errors import CaffeWarning, ShapeError
from caffelite.ir.dtypes import F64
from caffelite.testing import NORMALIZATION, Tolerance, assert_close, check_gradients
from tests.layers.harness import Case, Suite


def spelled(path, blank, merge=True):
    return [int(c) for c in ([c for c, _ in groupby(path)] if merge else path) if c != blank]


def unpadded(row, blank):
    return [int(c) for c in row.flat if c not in (blank, -1)]


def by_every_path(logits, labels, blank):
    """-log P(labels) for one item, and its gradient."""
    p = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    steps, visits = np.arange(len(p)), np.zeros_like(p)
    for path in product(range(p.shape[1]), repeat=len(p)):
        if spelled(path, blank) == labels:
            visits[steps, path] += p[steps, path].prod()
    total = visits[0].sum()
    return -np.log(total), p - visits / total


class OnSequences(Suite):
    """The batch is the scores' second axis."""

    def test_the_batch_may_change_and_be_empty(self):
        run = self.build(self.typical)
        for steps, items in (4, 1), (5, 0), (3, 5):
            run.bottom[0].reshape(steps, items, 3)
            run.bottom[0].data[...] = run.random.normal(size=(steps, items, 3))
            run.bottom[1].reshape(items, 2)
            run.bottom[1].data[...] = run.random.integers(3, size=(items, 2))
            self.check_forward(run)


WORDS = [(5, 5, 3), np.array([[1, 2, 1], [1, 1, 0], [0, 2, 0], [0, 0, 0], [2, 2, 2]])]
SEQUENCE_MISTAKES = {
    "three axes": Case([(5, 5), WORDS[1]]),
    "at least one class": Case([(5, 5, 0), WORDS[1]]),
    "a row for each of the 5 items": Case([(5, 5, 3), np.zeros((4, 2))]),
    **{f"label {bad} is outside the range 0..2": Case([(1, 1, 3), np.array([[bad]])]) for bad in (3, -2, np.nan)},
}


class TestCtcLoss(OnSequences):
    type, field, tolerance = "CtcLoss", "ctc_loss_param", NORMALIZATION
    cases = {
        "repeats, gaps and no labels": Case(WORDS, "alphabet_size: 3"),
        "the last class is the blank": Case([(4, 2, 3, 1), np.array([[0, 0, 2], [1, -1, -1]])], "blank_label: 2"),
        "the first steps": Case([(9, 2, 3), np.array([[1, 2], [2, 2]])], "time_step: 3"),
        "one label an item": Case([(3, 2, 3), np.array([1, 2])]),
        "sure and wrong": Case([np.tile([-90, 90, 0], (4, 1, 1)), np.array([[2, 2]])]),
    }
    mistakes = SEQUENCE_MISTAKES | {
        "alphabet_size is 4": Case(WORDS, "alphabet_size: 4"),
        "only 5 steps": Case(WORDS, "time_step: 6"),
        "the blank is 3": Case(WORDS, "blank_label: 3"),
        "they differ": Case(WORDS, "blank_label: 1 blank_index: 2"),
    }

    def each_item(self, layer, logits, labels):
        param, logits = layer.param, logits.reshape(logits.shape[:3])
        blank, counted = (param.blank_label or param.blank_index) % 3, logits[: param.time_step or None]
        return [by_every_path(counted[:, n], unpadded(row, blank), blank) for n, row in enumerate(labels)]

    def reference(self, layer, logits, labels):
        return sum(cost for cost, _ in self.each_item(layer, logits, labels)) / max(len(labels), 1)

    def test_the_gradient_is_that_of_the_sum_times_the_loss_weight(self, case, target):
        run = self.build(case)
        expected = np.zeros(run.bottom[0].shape[:3])
        for n, (_, gradient) in enumerate(self.each_item(run.layer, *run.inputs())):
            expected[: len(gradient), n] = 0.5 * gradient
        run.forward()
        for _ in range(2):
            assert_close(run.backward(0.5)[0].reshape(expected.shape), expected, Tolerance(absolute=1e-5))

    @pytest.mark.parametrize("precision", ["f32", "f64"])
    def test_for_one_item_that_is_the_true_gradient(self, precision):
        run = self.build(Case([(9, 1, 4), np.array([[1, 1, 3, 2]])]))
        check_gradients(run.layer, run.bottom, run.top, precision=precision)

    def test_labels_that_do_not_fit_are_left_out_with_a_warning(self):
        run = self.build(Case([(3, 3, 3), np.array([[1, 1, 2], [1, 2, 1], [2, 2, 2]])]))
        cost, gradient = by_every_path(run.inputs()[0][:, 1], [1, 2, 1], 0)
        with pytest.warns(CaffeWarning, match="'it' leaves out items whose labels do not fit into their steps"):
            assert_close(run.forward()[0], cost, NORMALIZATION)
        assert_close(run.backward(1)[0], gradient[:, None] * [[0], [1], [0]], Tolerance(absolute=1e-5))

    @pytest.mark.parametrize(("logit", "loss"), [(np.nan, np.nan), (np.inf, np.nan), (-np.inf, np.inf)])
    def test_a_logit_that_is_not_finite_shows_in_the_loss(self, logit, loss):
        run = self.build(Case([np.array([[[0, logit, 0]], [[0, 0, 0]]]), np.array([[1, 2]])]))
        np.testing.assert_equal(run.forward()[0], loss)

    def test_a_backward_pass_needs_the_shape_of_the_forward_pass(self):
        run = self.build(self.typical)
        run.forward()
        run.bottom[0].reshape(6, 5, 3)
        with pytest.raises(ShapeError, match="changed shape"):
            run.backward(1)

    @pytest.mark.parametrize(
        ("steps", "items", "classes", "longest", "spread", "error"),
        [(26, 19, 37, 12, 1, 1e-5), (70, 35, 5, 34, 5, 1e-4), (9, 3, 1001, 4, 3, 1e-5), (3000, 2, 29, 400, 3, 1e-3)],
    )
    def test_it_agrees_with_pytorch_in_double(self, steps, items, classes, longest, spread, error, target):
        torch = pytest.importorskip("torch")
        random = np.random.default_rng(0)
        lengths = np.linspace(longest, 0, items).astype(int)
        labels = random.integers(1, classes, (items, longest)) * (np.arange(longest) < lengths[:, None])
        run = self.build(Case([random.normal(0, spread, (steps, items, classes)), labels]))
        x = torch.tensor(run.inputs()[0], requires_grad=True)
        total = torch.nn.functional.ctc_loss(
            x.log_softmax(2), torch.tensor(labels), [steps] * items, lengths.tolist(), reduction="sum"
        )
        total.backward()
        for loss_error, gradient_error in (1e-6, error), (1e-12, 1e-9):
            assert run.forward()[0] == pytest.approx(total.item() / items, rel=loss_error)
            assert_close(run.backward(1)[0], x.grad.numpy(), Tolerance(absolute=gradient_error))
            for blob in *run.bottom, *run.top:
                blob.promote(F64)


class TestWarpCTCLoss(OnSequences):
    type, field, tolerance = "WarpCTCLoss", "ctc_loss_param", NORMALIZATION
    cases = {"default": Case(WORDS), **{f"blank {n}": Case(WORDS, f"blank_index: {n}") for n in (1, -1)}}
    steps, lengths, columns = np.array([5, 2, 3]), np.array([3, 1, 0]), np.array([[1, 2, 9], [1, 9, 9], [2, 9, 9]])
    flags = np.array([[0, 1, 1, 1, 1], [0, 1, 0, 1, 0], [0, 1, 1, 0, 0]]).T
    mistakes = SEQUENCE_MISTAKES | {
        "a column for each of the 3 items": Case([(5, 3, 3), flags, (3, 2)]),
        "flags must have shape": Case([(5, 3, 3), flags[:4], columns]),
        "a number for each of the 3 items": Case([(5, 3, 3), steps, (2,), columns]),
        "said to have 5 steps": Case([(4, 3, 3), steps, lengths, columns]),
        "said to have 3 labels": Case([(5, 3, 3), steps, lengths, columns[:2]]),
    }
    each_item, reference = TestCtcLoss.each_item, TestCtcLoss.reference

    @pytest.mark.parametrize("targets", [[steps, lengths, columns], [flags, np.where(columns < 9, columns - 1, -1)]])
    def test_items_may_differ_in_length(self, targets):
        run = self.build(Case([(5, 3, 3), *targets]))
        logits, total, expected = run.inputs()[0], 0, np.zeros((5, 3, 3))
        for n, (steps, labels) in enumerate(zip(self.steps, [[1, 1, 2], [2], []], strict=True)):
            cost, expected[:steps, n] = by_every_path(logits[:steps, n], labels, 0)
            total += cost
        assert_close(run.forward()[0], total / 3, NORMALIZATION)
        assert_close(run.backward(1)[0], expected, Tolerance(absolute=1e-5))


@cache
def edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


GUESSES = np.random.default_rng(0).integers(3, size=(60, 4))


class TestCTCGreedyDecoder(OnSequences):
    type, field = "CTCGreedyDecoder", "ctc_decoder_param"
    cases = {
        "with labels": Case([(4, 60, 3), GUESSES]),
        "long readings": Case([(15, 60, 3), GUESSES], "blank_index: -1"),
        "nothing to read": Case([np.zeros((4, 2, 3)), np.array([[0, -1], [1, -1]])]),
        "alone": Case((9, 5, 3, 1)),
        "repeats stay": Case((9, 5, 3), "ctc_merge_repeated: false blank_index: 1"),
    }
    mistakes = SEQUENCE_MISTAKES | {"the blank is 3": Case(WORDS, "blank_index: 3")}

    def reference(self, layer, scores, labels=None):
        blank, (steps, items) = layer.param.blank_index % 3, scores.shape[:2]
        paths = scores.argmax(2).reshape(steps, items).T
        readings = [spelled(path, blank, layer.param.ctc_merge_repeated) for path in paths]
        if labels is None:
            return np.reshape([word + [-1] * (steps - len(word)) for word in readings], (items, steps, 1, 1))
        pairs = [(tuple(word), tuple(unpadded(row, blank))) for word, row in zip(readings, labels, strict=True)]
        likeness = sum(1 - edit_distance(a, b) / max(len(a), len(b), 1) for a, b in pairs)
        return np.reshape([likeness, sum(a == b for a, b in pairs)], (1, 2, 1, 1)) / max(items, 1)


class TestLabelsequenceAccuracy(Suite):
    type, field = "LabelsequenceAccuracy", "labelsequence_accuracy_param"
    cases = {"default": Case([(60, 3, 3), GUESSES]), "another blank": Case([(60, 5, 3), GUESSES], "blank_label: 2")}
    mistakes = SEQUENCE_MISTAKES

    def reference(self, layer, scores, labels):
        blank, pairs = layer.param.blank_label, zip(scores.argmax(2), labels, strict=True)
        return sum(spelled(path, blank) == unpadded(row, blank) for path, row in pairs) / max(len(labels), 1)


def test_a_net_learns_to_read_without_being_told_where():
    solver = caffelite.get_solver("""
        base_lr: 0.01 lr_policy: "fixed" net_param {
          layer { name: "in" type: "Input" top: "x" top: "label"
                  input_param { shape { dim: [9, 16, 5] } shape { dim: [16, 3] } } }
          layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 5 axis: 2 } }
          layer { name: "loss" type: "CtcLoss" bottom: "y" bottom: "label" top: "loss" }
          layer { name: "read" type: "CTCGreedyDecoder" bottom: "y" bottom: "label" top: "accuracy" }
        }""")
    random, accuracies = np.random.default_rng(0), []
    for _ in range(150):
        labels, paths = random.integers(1, 5, (16, 3)), np.zeros((16, 9), int)
        np.put_along_axis(paths, 3 * np.arange(3) + random.integers(2, size=(16, 3)), labels, axis=1)
        solver.net.blobs["x"].data[...], solver.net.blobs["label"].data[...] = 3 * np.eye(5)[paths.T], labels
        solver.step(1)
        accuracies.append(solver.net.blobs["accuracy"].data.flat[1])
    assert (accuracies[0], accuracies[-1]) == (0, 1)
