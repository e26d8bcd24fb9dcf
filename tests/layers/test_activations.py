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
