import numpy as np
import pytest

from caffelite.errors import ShapeError
from caffelite.testing import EXACT, NORMALIZATION, assert_close
from tests.layers.harness import Alone, Case, InPlace

IMAGE = (2, 7, 4, 5)


class TestSoftmax(InPlace):
    type, field = "Softmax", "softmax_param"
    cases = {
        "rows": Case((3, 10)),
        "long rows": Case((2, 101)),
        "one class": Case((3, 1)),
        "channels": Case(IMAGE),
        "axis 0": Case(IMAGE, "axis: 0"),
        "last axis": Case(IMAGE, "axis: -1"),
        "extremes": Case(np.array([[1e4, 1e4, -1e4], [-1e30, -2e30, -np.inf]]), smooth=False),
    }
    mistakes = {"axis 1 is out of range": Case((5,))}

    def reference(self, layer, x):
        powers = np.exp(x - x.max(layer.param.axis, keepdims=True))
        return powers / powers.sum(layer.param.axis, keepdims=True)


class TestLRN(InPlace):
    type, field, tolerance = "LRN", "lrn_param", NORMALIZATION
    cases = {
        "across": Case(IMAGE),
        "across, all settings": Case((1, 37, 2, 3), "local_size: 3 alpha: 0.7 beta: 0.6 k: 2"),
        "wider than the channels": Case((2, 3, 2, 2), "local_size: 15"),
        "size 1": Case(IMAGE, "local_size: 1 beta: 0.5"),
        "within": Case(IMAGE, "norm_region: WITHIN_CHANNEL local_size: 3"),
        "within, k is unused": Case((1, 17, 2, 6), "norm_region: WITHIN_CHANNEL alpha: 3 beta: 0.4 k: 5"),
        "across, 3-D": Case((2, 5, 2, 3, 2)),
        "within, 1-D": Case((2, 3, 7), "norm_region: WITHIN_CHANNEL local_size: 3"),
    }
    mistakes = {"must be odd, not 4": Case(IMAGE, "local_size: 4"), "at least one more": Case((2, 3))}

    def reference(self, layer, x):
        param = layer.param
        axes, k = ((1,), param.k) if param.norm_region == param.ACROSS_CHANNELS else (range(2, x.ndim), 1)
        total = x * x
        for axis in axes:
            places = np.arange(x.shape[axis])
            near = abs(places[:, None] - places) <= param.local_size // 2
            total = np.moveaxis(np.tensordot(near, total, (1, axis)), 0, axis)
        return x * (k + param.alpha * total / param.local_size ** len(axes)) ** -param.beta


class TestBatchNorm(InPlace):
    type, field, tolerance = "BatchNorm", "batch_norm_param", NORMALIZATION
    cases = {
        "training": Case(IMAGE, more="phase: TRAIN"),
        "testing": Case(IMAGE, more="phase: TEST"),
        "rows": Case((9, 19), "eps: 0.1", more="phase: TRAIN"),
        "one sample": Case((1, 3), more="phase: TRAIN"),
        "one axis": Case((9,), more="phase: TRAIN"),
        "stored statistics in training": Case((2, 3, 2, 3, 4), "use_global_stats: true eps: 0.1", more="phase: TRAIN"),
        "batch statistics in testing": Case(IMAGE, "use_global_stats: false", more="phase: TEST"),
        "far from zero": Case(np.arange(96.0, 104).reshape(4, 2), more="phase: TRAIN", smooth=False),
    }
    mistakes = {"takes 1 bottom": Case([IMAGE, IMAGE])}

    def parameter(self, random, shape):
        return random.uniform(0.5, 2, shape)

    def reference(self, layer, x, means, variances, weight):
        param, channels = layer.param, np.moveaxis(x, 1, -1) if x.ndim > 1 else x[:, None]
        mean, variance = means / weight, variances / weight
        stored = param.use_global_stats if param.HasField("use_global_stats") else layer.phase == 1
        if not stored and x.size:
            rows = channels.reshape(-1, len(means))
            mean, variance = rows.mean(0), rows.var(0)
        y = (channels - mean) / np.sqrt(variance + param.eps)
        return np.moveaxis(y, -1, 1) if x.ndim > 1 else y[:, 0]

    def test_training_updates_the_statistics_once_a_pass(self, target):
        run = self.build(Case(IMAGE, "moving_average_fraction: 0.5", more="phase: TRAIN"))
        for _ in range(2):
            x, *before = run.inputs()
            run.backward(*run.forward())
            news = x.mean((0, 2, 3)), x.var((0, 2, 3), ddof=1), 1
            for after, old, new in zip(run.inputs()[1:], before, news, strict=True):
                assert_close(after, 0.5 * old + new, NORMALIZATION)

    @pytest.mark.parametrize("case_name", ["testing", "empty"])
    def test_the_statistics_stay_without_a_batch_to_learn_from(self, case_name):
        run = self.build(self.cases.get(case_name, Case((0, 3), more="phase: TRAIN")))
        before = np.concatenate(run.inputs()[1:])
        run.forward()
        assert_close(np.concatenate(run.inputs()[1:]), before, EXACT)

    def test_untrained_statistics_count_as_zero(self):
        run = Alone('type: "BatchNorm" phase: TEST batch_norm_param { eps: 0.25 }', IMAGE)
        assert_close(run.forward()[0], 2 * run.inputs()[0], NORMALIZATION)

    def test_another_number_of_channels_is_explained(self):
        run = self.build(self.typical)
        run.bottom[0].reshape(2, 8, 4, 5)
        with pytest.raises(ShapeError, match="for 7 channels"):
            run.forward()


class TestMVN(InPlace):
    type, field, tolerance = "MVN", "mvn_param", NORMALIZATION
    cases = {
        "each channel": Case(IMAGE),
        "across channels": Case(IMAGE, "across_channels: true"),
        "mean only": Case(IMAGE, "normalize_variance: false"),
        "rows": Case((3, 37), "across_channels: true"),
        "large eps": Case(IMAGE, "eps: 0.5", smooth=False),  # Caffe's gradient takes eps to be tiny
        "flat": Case(np.ones(IMAGE), smooth=False),
    }
    mistakes = {"takes 1 bottom": Case([IMAGE, IMAGE])}

    def reference(self, layer, x):
        x, axes = x.reshape(*x.shape, *[1] * (4 - x.ndim)), (1, 2, 3) if layer.param.across_channels else (2, 3)
        spread = x.std(axes, keepdims=True) + layer.param.eps if layer.param.normalize_variance else 1
        return (x - x.mean(axes, keepdims=True)) / spread
