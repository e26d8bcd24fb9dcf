"""The layers of caffe-face, SphereFace and AM-Softmax."""

import pickle
from math import prod

import numpy as np
import pytest

import caffelite
from caffelite.errors import DataError
from caffelite.proto import read_binary, write_binary
from caffelite.proto.caffe_pb2 import SolverState
from caffelite.solvers import passes
from caffelite.testing import DOT_PRODUCT, EXACT, NORMALIZATION, assert_close, check_gradients
from tests.layers.harness import Alone, Case, Differentiable, InPlace, Suite
from tests.layers.test_losses import BAD_LABELS

LABELS = np.array([2, 0, 2, 4, 2, 1])
FEATURES = [(6, 7), LABELS]
TRAIN = "phase: TRAIN"
MARGINS = "SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"


def unit(weights, axis=1, eps=0.0):
    return weights / np.sqrt((weights**2).sum(axis, keepdims=True) + eps)


def rows_of(layer, x):
    return x.reshape(prod(x.shape[: layer.param.axis]), prod(x.shape[layer.param.axis :]))


def with_settings(mistakes, settings):
    return {complaint: Case(case.bottoms, settings) for complaint, case in mistakes.items()}


class TestFlip(InPlace):
    type, field = "Flip", "flip_param"
    cases = {
        "width": Case((2, 3, 4, 19)),
        "height": Case((2, 19, 4, 3), "flip_width: false flip_height: true"),
        "both": Case((2, 3, 4, 5), "flip_height: true"),
        "neither": Case((2, 3, 4, 5), "flip_width: false"),
    }
    mistakes = {"four axes": Case((2, 3))}

    def reference(self, layer, x):
        return np.flip(x, [2] * layer.param.flip_height + [3] * layer.param.flip_width)


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("transpose", [False, True])
def test_a_normalized_inner_product_is_a_plain_one_on_unit_weights(phase, transpose, target):
    def build(more):
        settings = f'num_output: 5 transpose: {transpose} weight_filler {{ type: "gaussian" }} {more}'
        return Alone(f'type: "InnerProduct" phase: {phase} inner_product_param {{ {settings} }}', (3, 2, 11))

    normalized, plain = build("normalize: true"), build("")
    raw = normalized.inputs()[1]
    plain.layer.blobs[0].data[...] = scaled = unit(raw, axis=0 if transpose else 1, eps=1e-6)
    assert_close(normalized.forward(), plain.forward(), DOT_PRODUCT)
    assert_close(normalized.layer.blobs[0].data, scaled if phase == "TRAIN" else raw, NORMALIZATION)
    dy = plain.random.normal(size=(3, 5))
    assert_close(normalized.backward(dy), plain.backward(dy), DOT_PRODUCT)
    assert_close(normalized.layer.blobs[0].diff, plain.layer.blobs[0].diff, DOT_PRODUCT)


class TestCenterLoss(Suite):
    type, field, tolerance = "CenterLoss", "center_loss_param", NORMALIZATION
    cases = {
        "rows": Case(FEATURES, "num_output: 5"),
        "images": Case([(6, 3, 2, 7), LABELS.reshape(6, 1, 1, 1)], "num_output: 40"),
        "last axis": Case([(2, 3, 7), LABELS], "num_output: 5 axis: -1"),
    }
    mistakes = with_settings(BAD_LABELS, "num_output: 3") | {"num_output is missing": Case(FEATURES)}

    def reference(self, layer, x, labels, centres):
        pairs = zip(rows_of(layer, x), labels.flat, strict=True)
        return sum(((row - centres[int(n)]) ** 2).sum() for row, n in pairs) / (2 * max(labels.size, 1))

    @pytest.mark.parametrize("precision", ["f32", "f64"])
    def test_the_features_get_the_true_gradient(self, case, precision):
        run = self.build(Case(case.bottoms, case.settings, more="param { lr_mult: 0 }"))
        check_gradients(run.layer, run.bottom, run.top, precision=precision)

    def test_each_centre_is_drawn_to_its_items_whatever_the_loss_weight(self, target):
        run = self.build(self.typical)
        x, _, centres = run.inputs()
        run.forward()
        run.layer.blobs[0].diff[...] = 1
        run.backward(0.01)
        pulls = [(centre - x[n == LABELS]).sum(0) / (sum(n == LABELS) + 1) for n, centre in enumerate(centres)]
        assert_close(run.layer.blobs[0].diff, 1 + np.array(pulls), NORMALIZATION)


def psi(theta, m):
    k = min(int(theta * m / np.pi), m - 1)
    return (-1) ** k * np.cos(m * theta) - 2 * k, (-1) ** k * m * np.sin(m * theta) / np.sin(theta)


class TestMarginInnerProduct(Suite):
    type, field, tolerance = "MarginInnerProduct", "margin_inner_product_param", DOT_PRODUCT
    cases = {
        "annealed": Case(FEATURES, "num_output: 5 type: QUADRUPLE base: 9 gamma: 0.5 power: 1.3 iteration: 3", tops=2),
        "at its floor": Case(FEATURES, "num_output: 5 type: DOUBLE lambda_min: 5", tops=2, more=TRAIN),
        "last axis": Case([(2, 3, 7), LABELS], "num_output: 5 axis: 2 type: TRIPLE"),
        **{m: Case([(40, 2), np.arange(40) % 5], f"num_output: 5 type: {m} base: 0.5", more=TRAIN) for m in MARGINS},
    }
    mistakes = with_settings(BAD_LABELS, "num_output: 3") | {
        "num_output is missing": Case(FEATURES),
        "gamma must not be negative": Case(FEATURES, "num_output: 5 gamma: -1"),
        "iteration must be from 0": Case(FEATURES, "num_output: 5 iteration: -1"),
    }

    def reference(self, layer, features, labels, weights):
        param, x, weights, (passes,) = layer.param, rows_of(layer, features), unit(weights), layer.save_state()
        lambda_ = max(param.lambda_min, param.base * (1 + param.gamma * (passes + 1)) ** -param.power)
        logits = x @ weights.T
        for row, item, label in zip(logits, x, labels.astype(int), strict=True):
            length = np.linalg.norm(item)
            cosine = row[label] / length
            row[label] = length * (psi(np.arccos(cosine), param.type + 1)[0] + lambda_ * cosine) / (1 + lambda_)
        return [logits.reshape(*features.shape[: param.axis], len(weights)), np.array([lambda_])]

    @pytest.mark.parametrize("m", [1, 2, 3, 4])
    def test_the_gradients_are_spherefaces(self, m, target):
        case = self.cases[MARGINS[m - 1]]
        run = self.build(Case(case.bottoms, f"{case.settings} gamma: 1", more=TRAIN))  # so λ is 0.25 in this pass
        (x, labels, weights), dy = run.inputs(), run.random.normal(size=(40, 5))
        dx = dy @ unit(weights)
        for n, label in enumerate(labels.astype(int)):
            w, length = unit(weights)[label], np.linalg.norm(x[n])
            value, a = psi(np.arccos(cosine := w @ x[n] / length), m)
            b = (value - cosine * a) / length
            dx[n] += dy[n, label] * ((a * w + b * x[n]) / np.hypot(a, b) - w) / 1.25
        run.forward()
        assert_close(run.layer.blobs[0].data, unit(weights), NORMALIZATION)
        assert_close(run.backward(dy)[0], dx, DOT_PRODUCT)
        assert_close(run.layer.blobs[0].diff, dy.T @ x, DOT_PRODUCT)

    def test_features_and_weights_of_zeros_give_no_nan(self):
        run = self.build(Case([np.zeros((6, 7)), LABELS], "num_output: 5 type: QUADRUPLE", more=TRAIN))
        run.layer.blobs[0].data[2] = 0
        (logits,) = run.forward()
        assert abs(logits).max() < 1e-9
        assert np.isfinite(run.backward(np.ones((6, 5)))[0]).all()


class TestLabelSpecificAdd(Differentiable):
    type, field = "LabelSpecificAdd", "label_specific_add_param"
    cosines = [np.arange(30).reshape(6, 5) * 7 % 10 / 5 - 0.9, LABELS]
    annealing = "bias_base: -0.1 bias_gamma: 0.25 bias_power: -0.5 iteration: 2"
    cases = {
        "margin": Case(cosines, "bias: -0.4", more=TRAIN),
        "four axes": Case([cosines[0].reshape(6, 5, 1, 1), LABELS], "bias: 0.4", tops=2, more=TRAIN),
        "annealed": Case(cosines, f"{annealing} bias_min: -1", tops=2, more=TRAIN),
        "at its floor": Case(cosines, f"{annealing} bias_min: -0.2", tops=2, more=TRAIN),
        "at its ceiling": Case(cosines, f"{annealing} bias_min: -1 bias_max: -0.6", tops=2, more=TRAIN),
        "test": Case([cosines[0], LABELS + 9], "bias: -0.4 transform_test: true", more="phase: TEST"),
    }
    mistakes = {complaint: Case(case.bottoms, more=TRAIN) for complaint, case in BAD_LABELS.items()}

    def reference(self, layer, x, labels):
        param, bias, y, (t,) = layer.param, layer.param.bias, x.copy(), layer.save_state()
        if param.HasField("bias_base"):
            bias = param.bias_base + (1 + param.bias_gamma * t) ** param.bias_power - 1
            bias = min(max(bias, param.bias_min), param.bias_max)
        for row, label in zip(y, labels.astype(int), strict=True):
            if layer.phase == caffelite.TRAIN and row[label] > -bias:
                row[label] += bias
        return [y, np.array([bias])]


NET = """
    layer { name: "in" type: "Input" top: "x" top: "label" input_param { shape { dim: [30, 8] } shape { dim: 30 } } }
    layer { name: "embed" type: "InnerProduct" bottom: "x" top: "f"
            inner_product_param { num_output: 6 weight_filler { type: "xavier" } } }
    %s
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "logits" bottom: "label" top: "loss" }
"""
HEADS = {
    "centres": """
        layer { name: "head" type: "InnerProduct" bottom: "f" top: "logits" inner_product_param { num_output: 3 } }
        layer { name: "centres" type: "CenterLoss" bottom: "f" bottom: "label" top: "spread" loss_weight: 0.01
                center_loss_param { num_output: 3 } }""",
    "A-Softmax": """
        layer { name: "head" type: "MarginInnerProduct" bottom: "f" bottom: "label" top: "logits" top: "lambda"
                margin_inner_product_param { num_output: 3 type: QUADRUPLE base: 100 gamma: 0.12 iteration: 5
                                             weight_filler { type: "xavier" } } }""",
    "AM-Softmax": """
        layer { name: "unit" type: "Normalize" bottom: "f" top: "unit" }
        layer { name: "head" type: "InnerProduct" bottom: "unit" top: "cosines" inner_product_param {
                num_output: 3 normalize: true bias_term: false weight_filler { type: "xavier" } } }
        layer { name: "margin" type: "LabelSpecificAdd" bottom: "cosines" bottom: "label" top: "lowered"
                label_specific_add_param { bias_base: 0 bias_gamma: 0.01 bias_power: -1 bias_min: -0.35 } }
        layer { name: "scale" type: "Power" bottom: "lowered" top: "logits" power_param { scale: 10 } }""",
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
class TestTraining:
    @pytest.fixture
    def solver(self, head, tmp_path):
        def make():
            made = caffelite.get_solver(
                f'net_param {{ {NET % head} }} base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" random_seed: 1 '
                f'iter_size: 2 snapshot_prefix: "{(tmp_path / "run").as_posix()}"'
            )
            made.net.blobs["label"].data[...] = labels = np.arange(30) % 3
            made.net.blobs["x"].data[...] = np.random.default_rng(0).normal(2 * np.eye(3, 8)[labels], 0.3)
            return made

        return make

    @staticmethod
    def weights(solver):
        return np.concatenate([blob.peek().ravel() for blobs in solver.net.params.values() for blob in blobs])

    def test_it_learns_and_resumes_exactly(self, solver, tmp_path):
        whole, resumed = solver(), solver()
        whole.step(7)
        whole.snapshot()
        whole.step(40)
        resumed.restore(tmp_path / "run_iter_7.solverstate")
        resumed.step(40)
        assert_close(self.weights(resumed), self.weights(whole), EXACT)
        assert whole.net.blobs["loss"].data < 0.1
        copy = pickle.loads(pickle.dumps(whole.net))
        batch = {name: whole.net.blobs[name].data for name in ("x", "label")}
        assert_close(copy.forward(**batch)["loss"], whole.net.forward()["loss"], EXACT)

    def test_a_forks_snapshot_resumes_exactly_too(self, solver, tmp_path):
        whole, resumed, path = solver(), solver(), tmp_path / "run_iter_3.solverstate"
        whole.step(3)
        whole.snapshot()
        state = read_binary(path, SolverState)
        state.ClearField("layer_state")
        write_binary(path, state)
        resumed.restore(path)
        whole.step(2)
        resumed.step(2)
        assert_close(self.weights(resumed), self.weights(whole), EXACT)

    def test_an_iteration_that_fails_leaves_no_trace(self, solver):
        calm, failed = solver(), solver()
        failed.step(2)
        failed.net.blobs["label"].data[0] = 3
        with pytest.raises(DataError, match="label 3 is outside"):
            failed.step(1)
        failed.net.blobs["label"].data[0] = 0
        failed.step(2)
        calm.step(4)
        assert_close(self.weights(failed), self.weights(calm), EXACT)

    def test_a_large_net_trains_alike_in_place(self, solver, monkeypatch):
        small = solver()
        monkeypatch.setattr(passes, "MANY_WEIGHTS", 0)
        large = solver()
        small.step(5)
        large.step(5)
        assert_close(self.weights(large), self.weights(small), DOT_PRODUCT)
