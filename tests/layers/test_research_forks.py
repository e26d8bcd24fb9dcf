"""Layers from single research projects: Lstm, L-Softmax, the lifted structured loss and domain adaptation."""

from itertools import combinations

import numpy as np
import pytest

from caffelite.testing import DOT_PRODUCT, EXACT, NORMALIZATION, assert_close
from tests.layers.harness import Case, Differentiable, Suite

IMAGE = 2, 3, 4, 5
FLAGS = np.array([[0, 0], [1, 1], [1, 0], [1, 1]])


def lstm(x, flags, input_weights, hidden_weights, bias):
    h = c = np.zeros((x.shape[1], hidden_weights.shape[1]))
    for step, cont in zip(x, flags[..., None], strict=True):
        i, f, o, g = np.hsplit(step @ input_weights.T + (cont * h) @ hidden_weights.T + bias, 4)
        c = cont * c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        yield h


class TestLstm(Differentiable):
    type, field, tolerance = "Lstm", "lstm_param", NORMALIZATION
    cases = {
        "as in CTPN": Case((4, 2, 3), "num_output: 2"),
        "one stream": Case((4, 3), "num_output: 2"),
        "flat": Case((8, 3, 1), "num_output: 2 batch_size: 2"),
    }
    mistakes = {
        "num_output is missing": Case((4, 3)),
        "multiple of batch_size": Case((4, 3), "num_output: 2 batch_size: 3"),
        "a flag for each": Case([(4, 3), (3,)], "num_output: 2"),
        "must not be negative": Case((4, 3), "num_output: 2 clipping_threshold: -1"),
    }

    def reference(self, layer, x, *parameters):
        flat = x.ndim == 2 or layer.param.HasField("batch_size")
        x = x.reshape(-1, layer.param.batch_size, 3) if flat else x
        h = np.array(list(lstm(x, np.ones(x.shape[:2]), *parameters)))
        return h.reshape(-1, 2) if flat else h

    def test_the_batch_may_change_and_be_empty(self):
        run = self.build(self.typical)
        for streams in 1, 0, 5:
            run.bottom[0].reshape(3, streams, 3)
            self.check_forward(run)

    def test_an_empty_batch_adds_nothing_to_the_parameters(self):
        run = self.build(Case((4, 0, 3), "num_output: 2"))
        run.backward(*run.forward())
        assert not any(blob.diff.any() for blob in run.layer.blobs)

    def test_with_flags_the_states_go_on(self):
        run = self.build(Case([(8, 3), FLAGS.reshape(8, 1)], "num_output: 2 batch_size: 2"))
        x, _, *parameters = run.inputs()
        (first,) = run.forward()
        run.bottom[1].data[...] = 1
        expected = lstm(np.tile(x.reshape(4, 2, 3), (2, 1, 1)), np.vstack([FLAGS, np.ones((4, 2))]), *parameters)
        assert_close(np.vstack([first, *run.forward()]), np.vstack(list(expected)), self.tolerance)

    def test_the_gates_gradients_are_clipped(self):
        """In one step of one stream, they are the bias's gradient."""
        free, clipped = (self.build(Case((1, 3), f"num_output: 2 clipping_threshold: {t}")) for t in (0, 0.5))
        for run in free, clipped:
            run.forward()
            run.backward([30, -30])
        assert abs(free.layer.blobs[2].diff).max() > 1
        assert_close(clipped.layer.blobs[2].diff, free.layer.blobs[2].diff.clip(-0.5, 0.5), EXACT)


class TestLargeMarginInnerProduct(Differentiable):
    type, field, tolerance = "LargeMarginInnerProduct", "largemargin_inner_product_param", NORMALIZATION
    cases = {
        kind: Case([(6, 3), np.arange(6) % 4], f"num_output: 4 base: 0.5 type: {kind}")
        for kind in ("QUADRUPLE", "TRIPLE", "DOUBLE", "SINGLE")
    }
    mistakes = {"gamma must not be negative": Case([(2, 3), np.zeros(2)], "num_output: 4 gamma: -1")}

    def reference(self, layer, x, labels, weights):
        logits, m = x @ weights.T, layer.param.type + 1
        for row, item, label in zip(logits, x, labels.astype(int), strict=True):
            lengths = np.linalg.norm(item) * np.linalg.norm(weights[label])
            angle = np.arccos(row[label] / lengths)
            k = angle * m // np.pi
            row[label] = (lengths * ((-1) ** k * np.cos(m * angle) - 2 * k) + 0.5 * row[label]) / 1.5
        return logits


class TestLiftedStructureLoss(Differentiable):
    type, field = "LiftedStructSimilaritySoftmaxLoss", "lifted_struct_sim_softmax_loss_param"
    tolerance = NORMALIZATION
    cases = {
        "typical": Case([(6, 3), np.array([0, 0, 1, 0, 1, 2])], "margin: 2"),
        "one class": Case([(3, 2), np.zeros(3)]),
        "far apart": Case([np.array([[0], [900], [400], [4000]]), np.array([0, 0, 1, 2])], smooth=False),
    }
    mistakes = {"one label for each": Case([(3, 2), (2,)])}

    def reference(self, layer, x, labels):
        distances, terms = np.linalg.norm(x[:, None] - x, axis=2), []
        for i, j in combinations(range(len(x)), 2):
            if labels[i] == labels[j]:
                others = layer.param.margin - distances[[i, j]][:, labels != labels[i]]
                terms.append(max(np.logaddexp.reduce(others.ravel()) + distances[i, j], 0) ** 2 / 2)
        return np.array(np.mean(terms or 0))

    def test_equal_items_have_finite_gradients(self):
        run = self.build(Case([np.ones((3, 2)), np.array([0, 0, 1])]))
        run.forward()
        assert np.isfinite(run.backward(1)[0]).all()


class TestChannelScale(Differentiable):
    type = "ChannelScale"
    cases = {"image": Case([IMAGE, (2, 1, 4, 5)]), "rows": Case([(2, 3), (2,)])}
    mistakes = {"one factor for each pixel": Case([IMAGE, (2, 3)])}

    def reference(self, layer, x, factors):
        return x * factors.reshape(len(x), 1, *x.shape[2:])


class TestGradientScaler(Suite):
    type, field, tolerance = "GradientScaler", "gradient_scaler_param", EXACT
    cases = {"constant": Case(IMAGE, "scale_factor: -0.5"), "annealed": Case(IMAGE, "max_iter: 4")}
    mistakes = {"max_iter must be positive": Case(IMAGE, "max_iter: 0")}

    def reference(self, layer, x):
        return x

    def factors(self, settings, passes):
        run = self.build(Case((2,), settings))
        return np.array([run.forward() and run.backward(1)[0][0] for _ in range(passes)])

    def test_a_constant_factor(self):
        assert self.factors("scale_factor: -0.5", 2).tolist() == [-0.5, -0.5]

    def test_reversal_grows_with_the_passes(self):
        strength = 2 / (1 + np.exp(-3 * np.array([0, 0.5, 1, 1]))) - 1
        assert_close(
            self.factors("lower_bound: 1 upper_bound: 5 alpha: 3 max_iter: 2", 4), -1 - 4 * strength, DOT_PRODUCT
        )


class TestGradientSilent(Suite):
    type, tolerance = "GradientSilent", EXACT
    cases = {"typical": Case([IMAGE, (2,)])}
    mistakes = {"is empty": Case([IMAGE, (0,)])}

    def reference(self, layer, x, switch):
        return x

    @pytest.mark.parametrize(("switch", "expected"), [(0, 0), (2, 3)])
    def test_the_switch(self, switch, expected):
        run = self.build(Case([IMAGE, np.array([switch, 1])]))
        run.forward()
        assert (run.backward(3)[0] == expected).all()
