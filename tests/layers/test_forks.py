"""The forks' layers and fields, other than those for detection."""

import numpy as np
import pytest

from caffelite.errors import DataError
from caffelite.testing import EXACT, NORMALIZATION, assert_close, check_gradients
from tests.layers.harness import Alone, Case, Differentiable, InPlace

IMAGE = (2, 6, 4, 5)


def standardized(x, eps, mean=None, variance=None):
    if mean is None and x.size:
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3))
    return (x - mean.reshape(-1, 1, 1)) / np.sqrt(variance.reshape(-1, 1, 1) + eps) if x.size else x


class TestPermute(Differentiable):
    type, field, tolerance = "Permute", "permute_param", EXACT
    cases = {
        "channels last": Case(IMAGE, "order: [0, 2, 3, 1]"),
        "the rest follow": Case(IMAGE, "order: 2"),
        "nothing": Case((3, 2)),
    }
    mistakes = {"different axes": Case(IMAGE, "order: [1, 1]"), "less than 4": Case(IMAGE, "order: 4")}

    def reference(self, layer, x):
        return np.moveaxis(x, list(layer.param.order), range(len(layer.param.order)))


class TestShuffleChannel(Differentiable):
    type, field, tolerance = "ShuffleChannel", "shuffle_channel_param", EXACT
    cases = {"image": Case(IMAGE, "group: 3"), "rows": Case((3, 38), "group: 2")}
    mistakes = {"group 4 must divide": Case(IMAGE, "group: 4")}

    def reference(self, layer, x):
        return x[:, np.arange(x.shape[1]).reshape(layer.param.group, -1).T.ravel()]


class TestNormalize(InPlace):
    type, field, tolerance = "Normalize", "norm_param", NORMALIZATION
    cases = {
        "as in SSD": Case(IMAGE, "across_spatial: false channel_shared: false"),
        "whole items": Case(IMAGE, "eps: 3"),
        "zeros": Case(np.zeros((2, 3)), smooth=False),
    }
    mistakes = {"batch axis and channels": Case((4,))}

    def reference(self, layer, x, scale):
        axes = tuple(range(1, x.ndim)) if layer.param.across_spatial else 1
        return x / np.sqrt((x * x).sum(axes, keepdims=True) + layer.param.eps) * scale.reshape(-1, *[1] * (x.ndim - 2))


class TestNormalizeOfFaces(InPlace):
    type, tolerance = "Normalize", NORMALIZATION
    cases = {
        "bare": Case(IMAGE),
        "rows": Case((3, 19)),
        "tiny": Case(np.full((2, 3), 1e-3), smooth=False),
        "padded to four axes": Case((3, 5), more="normalize_param {}"),
        "L1": Case(np.array([[1, -2, 3.0]]), more='normalize_param { normalize_type: "L1" }'),
        "with the norm": Case(IMAGE, tops=2, more="normalize_param { bp_norm: true }"),
    }
    mistakes = {
        '"L1" or "L2"': Case(IMAGE, more='normalize_param { normalize_type: "l2" }'),
        "cannot go with": Case(IMAGE, more="normalize_param {} norm_param {}"),
    }

    def reference(self, layer, x):
        if layer.layer_param.HasField("normalize_param"):
            x = x.reshape(x.shape + (1,) * (4 - x.ndim))
        norm = np.sqrt((x * x).sum(1, keepdims=True) + 1e-6)
        if layer.layer_param.normalize_param.normalize_type == "L1":
            norm = abs(x).sum(1, keepdims=True) + 1e-6
        return [x / norm, norm]

    def test_the_norm_passes_no_gradient_unless_asked_to(self):
        run = self.build(Case(IMAGE, tops=2))
        y, norm = run.forward()
        assert not run.backward(np.zeros_like(y), np.ones_like(norm))[0].any()


class TestAxpy(Differentiable):
    type = "Axpy"
    cases = {"pooled": Case([(2, 6, 1, 1), IMAGE, IMAGE]), "rows": Case([(2, 6), IMAGE, IMAGE])}
    mistakes = {"a value for each": Case([(2, 5), IMAGE, IMAGE])}

    def reference(self, layer, a, x, y):
        return a.reshape(*x.shape[:2], 1, 1) * x + y


class TestCropCenter(Differentiable):
    type, field, tolerance = "CropCenter", "crop_center_param", EXACT
    cases = {"image": Case(IMAGE, "crop_size: [0, 0, 1, 2]")}
    mistakes = {"for each axis": Case(IMAGE, "crop_size: 1"), "leave something": Case(IMAGE, "crop_size: [0, 3, 0, 0]")}

    def reference(self, layer, x):
        return x[..., 1:3, 2:3]


class TestRepetition(Differentiable):
    type, field, tolerance = "Upsample", "upsample_param", EXACT
    cases = {"twice": Case(IMAGE, "scale: 2"), "thrice": Case((1, 19, 1, 2), "scale: 3"), "unset": Case(IMAGE)}
    mistakes = {"only setting": Case(IMAGE, "upsample_h: 8"), "height, width": Case((2, 3))}

    def reference(self, layer, x):
        scale = layer.param.scale if layer.param.HasField("scale") else 1
        return x.repeat(scale, 2).repeat(scale, 3)


def pooled(size, pooling):
    """Bottoms whose mask comes from pooling an image of this size."""
    _, mask = Alone(f'type: "Pooling" pooling_param {{ {pooling} }}', (2, 3, *size), tops=2).forward()
    return [mask.shape, mask]


class TestUnpooling:
    @pytest.mark.parametrize(
        ("size", "pooling", "settings"),
        [
            ((4, 6), "kernel_size: 2 stride: 2", ""),
            ((5, 6), "kernel_size: 2 stride: 2", "pad_out_h: true"),
            ((6, 4), "kernel_h: 3 kernel_w: 2 stride_h: 3 stride_w: 2", "scale_h: 3 scale_w: 2"),
            ((9, 8), "kernel_size: 3 stride: 2", "upsample_h: 9 upsample_w: 8"),
            ((7, 9), "kernel_size: 3 stride: 2 pad: 1", "upsample_h: 7 upsample_w: 9"),
        ],
    )
    def test_values_go_where_the_mask_says(self, size, pooling, settings):
        run = Alone(f'type: "Upsample" upsample_param {{ {settings} }}', pooled(size, pooling))
        x, mask = (array.reshape(6, -1) for array in run.inputs())
        expected = np.zeros((6, np.prod(size)))
        np.put_along_axis(expected, mask.astype(int), x, axis=1)
        assert_close(run.forward()[0], expected.reshape(2, 3, *size), EXACT)
        check_gradients(run.layer, run.bottom, run.top)

    def test_a_mask_of_another_size_is_explained(self):
        run = Alone('type: "Upsample"', pooled((24, 5), "kernel_size: 2 stride: 2"))
        with pytest.raises(DataError, match="does not come from pooling"):
            run.forward()


class TestInterp(Differentiable):
    type, field, tolerance = "Interp", "interp_param", NORMALIZATION
    sizes = {
        "height: 7 width: 3": (7, 3),
        "height: 1 width: 5": (1, 5),
        "zoom_factor: 3 height: 2 width: 2": (10, 13),
        "shrink_factor: 2": (2, 3),
        "shrink_factor: 2 zoom_factor: 4": (5, 9),
        "zoom_factor: 2 pad_beg: -1 pad_end: -2": (1, 3),
    }
    cases = {settings: Case(IMAGE, settings) for settings in sizes}
    mistakes = {"give height and width": Case(IMAGE, "height: 3"), "not be positive": Case(IMAGE, "pad_beg: 1")}

    def reference(self, layer, x):
        size = next(
            size for text, size in self.sizes.items() if type(layer)(f"interp_param {{{text}}}").param == layer.param
        )
        x = x[..., -layer.param.pad_beg : 4 + layer.param.pad_end, -layer.param.pad_beg : 5 + layer.param.pad_end]
        down, across = (
            np.maximum(1 - abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)), 0)
            for old, new in zip(x.shape[2:], size, strict=True)
        )
        return down @ x @ across.T


class TestBN(InPlace):
    type, field, tolerance = "BN", "bn_param", NORMALIZATION
    cases = {
        "SegNet, learning in either phase": Case(IMAGE, more="phase: TEST"),
        "SegNet, inference": Case(IMAGE, "bn_mode: INFERENCE"),
        "PSPNet, training": Case(IMAGE, "eps: 0.1", more="phase: TRAIN"),
        "PSPNet, frozen": Case(IMAGE, "frozen: true", more="phase: TRAIN"),
        "PSPNet by its four blobs": Case(IMAGE, more="phase: TEST" + " param {}" * 4),
    }
    mistakes = {"bn_mode cannot go with PSPNet": Case(IMAGE, "bn_mode: LEARN frozen: true")}

    def parameter(self, random, shape):
        return random.uniform(0.5, 2, shape)

    def reference(self, layer, x, scale, shift, *stored):
        if stored:
            x = standardized(x, layer.param.eps, *(stored if layer.param.frozen or layer.phase == 1 else ()))
        elif layer.param.bn_mode == layer.param.LEARN:
            x = standardized(x, 1e-9)
        return x * scale + shift

    def test_training_moves_the_statistics(self):
        run = self.build(Case(IMAGE, "momentum: 0.75", more="phase: TRAIN"))
        x, _, _, *old = run.inputs()
        run.forward()
        for blob, before, batch in zip(run.layer.blobs[2:], old, (np.mean, np.var), strict=True):
            assert_close(blob.data, 0.75 * before + 0.25 * batch(x, (0, 2, 3), keepdims=True), NORMALIZATION)


class TestBatchNormWithScaleAndBias(InPlace):
    type, field, tolerance = "BatchNorm", "batch_norm_param", NORMALIZATION
    cases = {
        "training": Case(IMAGE, "scale_bias: true", more="phase: TRAIN"),
        "the phase decides": Case(IMAGE, "scale_bias: true use_global_stats: false", more="phase: TEST"),
        "implied by a filler": Case(IMAGE, "bias_filler { value: 1 }", more="phase: TEST"),
    }
    mistakes = {"takes 1 bottom": Case([IMAGE, IMAGE], "scale_bias: true")}
    parameter = TestBN.parameter

    def reference(self, layer, x, means, variances, weight, scale, bias):
        y = standardized(x, 1e-5, *((means / weight, variances / weight) if layer.phase == 1 else ()))
        return y * scale.reshape(-1, 1, 1) + bias.reshape(-1, 1, 1)

    def test_the_averages_are_sound_from_the_first_batch_on(self):
        run = Alone('type: "BatchNorm" batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }', IMAGE)
        batches = run.random.normal(size=(3, *IMAGE))
        for count, batch in enumerate(batches, 1):
            run.bottom[0].data[...] = batch
            run.forward()
            shares, seen = 0.75 ** np.arange(count)[::-1], batches[:count]
            mean, variance, number = (blob.data for blob in run.layer.blobs[:3])
            assert_close(mean, np.average(seen.mean((1, 3, 4)), 0, shares), NORMALIZATION)
            assert_close(variance, np.average(seen.var((1, 3, 4), ddof=1), 0, shares), NORMALIZATION)
            assert number == 1


class TestSmoothL1Loss(Differentiable):
    type, field, tolerance = "SmoothL1Loss", "smooth_l1_loss_param", NORMALIZATION
    errors = np.array([[-2, -0.15, 0.1], [0.5, 0.05, 3]])
    cases = {
        "plain": Case([errors + 1, np.ones((2, 3))]),
        "weights": Case([errors, np.zeros((2, 3)), np.full((2, 3), 1.2), (2, 3)], "sigma: 2"),
    }
    mistakes = {"same number of elements": Case([(2, 3), (2, 4)]), "sigma": Case([(2, 3), (2, 3)], "sigma: 0")}

    def reference(self, layer, a, b, inside=1, outside=1):
        d, s = abs(inside * (a - b)), layer.param.sigma**2
        return (outside * np.where(d < 1 / s, s * d * d / 2, d - 1 / (2 * s))).sum() / max(len(a), 1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvolutionDepthwise", ""),
        ("ConvolutionDepthwise", "num_output: 12 group: 2"),
        ("DepthwiseConvolution", "num_output: 6 group: 6"),
    ],
)
def test_depthwise_spellings_have_a_kernel_for_each_channel(kind, settings):
    run = Alone(
        f'type: "{kind}" convolution_param {{ kernel_size: 1 weight_filler {{ type: "xavier" }} {settings} }}', IMAGE
    )
    x, weights, _ = run.inputs()
    assert_close(run.forward()[0], x * weights.reshape(6, 1, 1), NORMALIZATION)
    check_gradients(run.layer, run.bottom, run.top)


@pytest.mark.parametrize(
    ("phase", "settings", "values"),
    [
        ("TRAIN", "scale_train: false", {0, 1}),
        ("TEST", "scale_train: false", {0.25}),
        ("TEST", "sample_weights_test: true", {0, 4}),
    ],
)
def test_dropout_fields(phase, settings, values):
    run = Alone(f'type: "Dropout" phase: {phase} dropout_param {{ dropout_ratio: 0.75 {settings} }}', np.ones((9, 9)))
    assert set(run.forward()[0].ravel()) == values
    check_gradients(run.layer, run.bottom, run.top)


def test_class_weighting_weighs_each_label_but_not_the_divisor():
    settings = "weight_by_label_freqs: true class_weighting: [0.5, 2, 3] ignore_label: 7"
    run = Alone(f'type: "SoftmaxWithLoss" loss_param {{ {settings} }}', [(3, 3), np.array([2, 7, 0])])
    x, _ = run.inputs()
    losses = np.log(np.exp(x).sum(1, keepdims=True)) - x
    assert_close(run.forward()[0], (3 * losses[0, 2] + 0.5 * losses[2, 0]) / 2, NORMALIZATION)
    check_gradients(run.layer, run.bottom, run.top)
