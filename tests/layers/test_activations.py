import numpy as np
import pytest

from caffelite.testing import ELEMENTWISE, EXACT, assert_close, check_gradients
from tests.layers.harness import Alone, Case, InPlace

IMAGE = (2, 3, 5, 7)
WIDE = np.linspace(-9, 9, 402).reshape(2, 201)
EXTREME = np.array([-np.inf, -1e30, -100, -1e-30, 0, 1e-30, 100, 1e30, np.inf])
SHAPES = {
    "image": Case(IMAGE),
    "scalar": Case(np.array(0.5)),
    "odd length": Case((1823,)),
    "wide range": Case(WIDE),
    "extremes": Case(EXTREME, smooth=False),
}


class Activation(InPlace):
    cases = SHAPES
    mistakes = {"takes 1 bottom blob.*not 2": Case([IMAGE, IMAGE]), "takes 1 top blob.*not 2": Case(IMAGE, tops=2)}


class TestReLU(Activation):
    type, field = "ReLU", "relu_param"
    cases = SHAPES | {f"slope {slope}": Case(WIDE, f"negative_slope: {slope}") for slope in (0.1, -0.5, 2)}

    def reference(self, layer, x):
        return np.maximum(x, 0) + (layer.param.negative_slope and layer.param.negative_slope * np.minimum(x, 0))

    @pytest.mark.parametrize("slope", [0, 0.25])
    def test_zero_has_the_slope_of_the_negatives(self, slope):
        run = self.build(Case(np.array([-1, 0, 1]), f"negative_slope: {slope}"))
        run.forward()
        assert_close(run.backward(1), [[slope, slope, 1]], EXACT)


class TestReLU6(TestReLU):
    type, field = "ReLU6", "relu6_param"

    def reference(self, layer, x):
        return np.minimum(super().reference(layer, x), 6)


class TestSigmoid(Activation):
    type = "Sigmoid"

    def reference(self, layer, x):
        return np.exp(-np.logaddexp(0, -x))


class TestTanH(Activation):
    type = "TanH"

    def reference(self, layer, x):
        return np.tanh(x)


class TestDropout(InPlace):
    type, field = "Dropout", "dropout_param"
    cases = {
        "testing": Case(IMAGE, more="phase: TEST"),
        "training, ratio 0": Case(IMAGE, "dropout_ratio: 0", more="phase: TRAIN"),
    }
    mistakes = {f"less than 1, not {r}": Case(IMAGE, f"dropout_ratio: {r}", more="phase: TRAIN") for r in (1, -0.5)}

    def reference(self, layer, x):
        return x

    def training(self, shape, ratio=0.5, **options):
        return Alone(f'type: "Dropout" phase: TRAIN dropout_param {{ dropout_ratio: {ratio} }}', shape, **options)

    @pytest.mark.parametrize("ratio", [0.1, 0.5, 0.75])
    def test_training_drops_its_share_and_scales_the_rest(self, ratio, target):
        run = self.training((7, 11, 13, 17), ratio)
        (x,), (y,) = run.inputs(), run.forward()
        assert_close(y, np.where(y == 0, 0, x / (1 - ratio)), ELEMENTWISE)
        assert abs((y == 0).mean() - ratio) < 4 * np.sqrt(ratio * (1 - ratio) / y.size)

    @pytest.mark.parametrize("in_place", [False, True])
    def test_backward_uses_the_mask_of_its_forward(self, in_place, target):
        run = self.training(IMAGE, in_place=in_place)
        check_gradients(run.layer, run.bottom, run.top)

    def test_masks_are_independent_and_can_be_repeated(self):
        run = self.training(np.ones((100, 100)))
        state = run.layer.save_state()
        (first,), (second,) = run.forward(), run.forward()
        for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
            assert abs((a == b).mean() - 0.5) < 0.02
        run.layer.load_state(state)
        assert_close(run.forward(), [first], EXACT)


POSITIVE = np.linspace(0.5, 4, 74).reshape(2, 37)


class TestELU(Activation):
    type, field = "ELU", "elu_param"
    cases = SHAPES | {f"alpha {alpha}": Case(WIDE, f"alpha: {alpha}") for alpha in (0, 0.5, -1)}

    def reference(self, layer, x):
        return np.maximum(x, 0) + layer.param.alpha * np.expm1(np.minimum(x, 0))


class TestBNLL(Activation):
    type = "BNLL"

    def reference(self, layer, x):
        return np.logaddexp(0, x)


class TestSwish(Activation):
    type, field = "Swish", "swish_param"
    cases = {"image": Case(IMAGE), "extremes": Case(EXTREME[1:], smooth=False)} | {
        f"beta {beta}": Case(WIDE, f"beta: {beta}") for beta in (0, 1.5)
    }

    def reference(self, layer, x):
        return x * np.exp(-np.logaddexp(0, -layer.param.beta * x))


class TestAbsVal(Activation):
    type, tolerance = "AbsVal", EXACT

    def reference(self, layer, x):
        return abs(x)


class TestClip(InPlace):
    type, field, tolerance = "Clip", "clip_param", EXACT
    cases = {"image": Case(IMAGE, "min: -0.5 max: 1"), "extremes": Case(EXTREME, "min: 0 max: 6", smooth=False)}
    mistakes = {"min": Case(IMAGE, "max: 1"), "no smaller": Case(IMAGE, "min: 2 max: 1")}

    def reference(self, layer, x):
        return np.clip(x, layer.param.min, layer.param.max)

    def test_the_gradient_passes_at_both_bounds(self):
        run = self.build(Case(np.arange(5), "min: 1 max: 3"))
        run.forward()
        assert_close(run.backward(1), [[0, 1, 1, 1, 0]], EXACT)


class TestThreshold(Activation):
    type, field, tolerance = "Threshold", "threshold_param", EXACT
    cases = SHAPES | {"on the threshold": Case(np.arange(4), "threshold: 2", smooth=False)}

    def reference(self, layer, x):
        return x > layer.param.threshold


class TestPower(Activation):
    type, field = "Power", "power_param"
    cases = {
        "linear": Case(IMAGE, "scale: -2 shift: 0.5"),
        "identity": Case(IMAGE),
        "no scale": Case(IMAGE, "power: 0.5 scale: 0 shift: 4"),
        **{f"power {n}": Case(IMAGE, f"power: {n} shift: 0.25") for n in (0, 2, 3)},
        **{f"power {n}": Case(POSITIVE, f"power: {n} scale: 0.5 shift: 1") for n in (-1, 0.5, 0.37, -2.4)},
    }

    def reference(self, layer, x):
        return (layer.param.shift + layer.param.scale * x) ** layer.param.power


class TestExp(InPlace):
    type, field = "Exp", "exp_param"
    cases = {"natural": Case(IMAGE), "all settings": Case(IMAGE, "base: 2 scale: -0.5 shift: 1")}
    mistakes = {"base must be positive": Case(IMAGE, "base: 0")}

    def reference(self, layer, x):
        return (np.e if layer.param.base == -1 else layer.param.base) ** (layer.param.shift + layer.param.scale * x)


class TestLog(InPlace):
    type, field = "Log", "log_param"
    cases = {"natural": Case(POSITIVE), "all settings": Case(POSITIVE, "base: 10 scale: 3 shift: 1")}
    mistakes = {"base must be positive": Case(IMAGE, "base: -2"), "to base 1": Case(IMAGE, "base: 1")}

    def reference(self, layer, x):
        base = np.e if layer.param.base == -1 else layer.param.base
        return np.log(layer.param.shift + layer.param.scale * x) / np.log(base)


class TestPReLU(InPlace):
    type, field = "PReLU", "prelu_param"
    cases = {"image": Case(IMAGE), "rows": Case((3, 37)), "shared": Case(IMAGE, "channel_shared: true")}
    mistakes = {"axis 1 is out of range": Case((4,))}

    def reference(self, layer, x, slope):
        return np.maximum(x, 0) + np.minimum(x, 0) * slope.reshape(-1, *[1] * (x.ndim - 2))

    def test_zero_has_the_slope_of_the_negatives_which_starts_at_a_quarter(self):
        run = Alone('type: "PReLU"', np.array([[-1, 0, 1]]))
        run.forward()
        assert_close(run.backward(1), [[[0.25, 0.25, 1]]], EXACT)
