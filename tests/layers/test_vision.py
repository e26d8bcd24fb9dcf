import math

import numpy as np
import pytest

from caffelite.errors import ShapeError
from caffelite.layers import create_layer
from caffelite.testing import DOT_PRODUCT, EXACT, assert_close
from tests.layers.harness import Alone, Case, Differentiable

IMAGE = (2, 3, 7, 9)
POSITIVE = np.random.default_rng(0).uniform(0.5, 2, (2, 5, 6, 7))


def setting(param, name, rank, default=None):
    """A window's setting for each axis."""
    stem = name.removesuffix("_size")
    given = {field.name: value for field, value in param.ListFields()}
    if f"{stem}_h" in given or f"{stem}_w" in given:
        return np.array([given.get(f"{stem}_h", 0), given.get(f"{stem}_w", 0)])
    return np.broadcast_to(given.get(name, default), rank).astype(int)


def window_settings(param, rank):
    return [setting(param, name, rank, default) for name, default in [("stride", 1), ("dilation", 1), ("pad", 0)]]


class TestConvolution(Differentiable):
    type, field, tolerance = "Convolution", "convolution_param", DOT_PRODUCT
    cases = {
        "3x3": Case(IMAGE, "num_output: 4 kernel_size: 3"),
        "3x3, padded, beyond a tile": Case((1, 33, 13, 15), "num_output: 65 kernel_size: 3 pad: 1"),
        "1x1": Case((2, 17, 5, 3), "num_output: 19 kernel_size: 1 bias_term: false"),
        "1x1, strided, padded": Case(IMAGE, "num_output: 4 kernel_size: 1 stride: 2 pad: 1"),
        "7x7, stride 2": Case((1, 3, 12, 11), "num_output: 16 kernel_size: 7 stride: 2 pad: 3"),
        "stride beyond the kernel": Case(IMAGE, "num_output: 1 kernel_size: 2 stride: 3"),
        "whole image": Case((3, 2, 4, 4), "num_output: 5 kernel_size: 4"),
        "rectangular": Case(IMAGE, "num_output: 4 kernel_h: 1 kernel_w: 4 stride_h: 2 stride_w: 1 pad_w: 2"),
        "dilated": Case(IMAGE, "num_output: 4 kernel_size: 3 dilation: [2, 3] pad: 2 stride: [1, 2]"),
        "groups": Case((2, 6, 5, 6), "num_output: 15 kernel_size: 3 group: 3"),
        "depthwise": Case((2, 19, 6, 9), "num_output: 19 kernel_size: 3 group: 19 pad: 1"),
        "depthwise, strided, dilated": Case(
            IMAGE, "num_output: 3 kernel_size: 3 group: 3 pad: 2 stride: 2 dilation: 2"
        ),
        "depthwise, two each": Case(IMAGE, "num_output: 6 kernel_size: 3 group: 3"),
        "two bottoms": Case([IMAGE] * 2, "num_output: 4 kernel_size: 3", tops=2),
        "axis 2": Case((2, *IMAGE), "num_output: 4 kernel_size: 3 axis: 2"),
        "axis 0": Case(IMAGE[1:], "num_output: 4 kernel_size: 3 axis: 0"),
        "0-D": Case((4, 5), "num_output: 3"),
        "1-D": Case((2, 3, 21), "num_output: 4 kernel_size: 5 stride: 2 pad: 1"),
        "3-D": Case((2, 4, 4, 5, 6), "num_output: 6 kernel_size: [2, 3, 3] stride: [1, 2, 1] pad: 1 group: 2"),
    }
    mistakes = {
        "num_output is missing": Case(IMAGE, "kernel_size: 3"),
        "kernel_size is missing": Case(IMAGE, "num_output: 4"),
        "kernel_size must not be 0": Case(IMAGE, "num_output: 4 kernel_size: 0"),
        "stride must not be 0": Case(IMAGE, "num_output: 4 kernel_size: 1 stride: 0"),
        "dilation must not be 0": Case(IMAGE, "num_output: 4 kernel_size: 1 dilation: 0"),
        "must be given together": Case(IMAGE, "num_output: 4 kernel_h: 3"),
        "in place of kernel_size": Case(IMAGE, "num_output: 4 kernel_size: 3 kernel_h: 3 kernel_w: 3"),
        "2 spatial axes, not 3 times": Case(IMAGE, "num_output: 4 kernel_size: [1, 1, 1]"),
        "group 2 must divide both 3 channels": Case(IMAGE, "num_output: 4 kernel_size: 3 group: 2"),
        "group 0": Case(IMAGE, "num_output: 4 kernel_size: 3 group: 0"),
        r"spans \(9, 9\) does not fit into \(7, 9\)": Case(IMAGE, "num_output: 4 kernel_size: 5 dilation: 2"),
        "each bottom needs a top": Case([IMAGE] * 2, "num_output: 4 kernel_size: 3"),
    }

    def reference(self, layer, *inputs):
        count = len(inputs) - len(layer.blobs)
        return [self.convolved(layer.param, x, *inputs[count:]) for x in inputs[:count]]

    def convolved(self, param, x, weights, bias=0):
        batch, taps = x.shape[: param.axis], np.array(weights.shape[2:], int)
        stride, dilation, pad = window_settings(param, len(taps))
        x = np.pad(x.reshape(math.prod(batch), *x.shape[param.axis :]), [(0, 0), (0, 0), *zip(pad, pad, strict=True)])
        space = (np.array(x.shape[2:], int) - (taps - 1) * dilation - 1) // stride + 1
        y = np.zeros((len(x), len(weights), *space))
        for place in np.ndindex(*space):
            start = place * stride
            window = x[..., *map(slice, start, start + taps * dilation, dilation)]
            groups = zip(np.split(window, param.group, 1), np.split(weights, param.group), strict=True)
            y[..., *place] = np.hstack([np.tensordot(a, w, [range(1, w.ndim)] * 2) for a, w in groups]) + bias
        return y.reshape(*batch, *y.shape[1:])

    def test_the_image_may_change_size(self):
        run = self.build(Case(IMAGE, "num_output: 4 kernel_size: 3 pad: 1"))
        for size in (1, 1), (2, 31), (30, 3):
            run.bottom[0].reshape(2, 3, *size)
            run.bottom[0].data[...] = run.random.normal(size=run.bottom[0].shape)
            self.check_forward(run)

    def test_another_number_of_channels_is_explained(self):
        run = self.build(self.typical)
        run.bottom[0].reshape(2, 5, 7, 9)
        with pytest.raises(ShapeError, match=r"5 channels .* does not fit weights of shape \(4, 3, 3, 3\)"):
            run.forward()


WINDOWS = {
    "2x2, rounded up": (IMAGE, "kernel_size: 2 stride: 2"),
    "overlapping, padded": ((1, 19, 8, 7), "kernel_size: 3 stride: 2 pad: 1"),
    "last window dropped": ((1, 3, 3, 3), "kernel_size: 2 stride: 2 pad: 1"),
    "rounded down": (IMAGE, "kernel_size: 2 stride: 2 round_mode: FLOOR"),
    "ceil_mode off": (IMAGE, "kernel_size: 2 stride: 2 ceil_mode: false"),
    "rectangular": (IMAGE, "kernel_h: 2 kernel_w: 3 stride_h: 1 stride_w: 2 pad_h: 1 pad_w: 0"),
    "kernel beyond the image": ((2, 3, 2, 2), "kernel_size: 3 stride: 2"),
    "global": (IMAGE, "global_pooling: true"),
    "a pad for each side": (IMAGE, "kernel_size: 3 stride: 2 pad_t: 2 pad_b: 1 pad_r: 2"),
    "padded after only": ((1, 5, 4, 4), "kernel_size: 2 pad_b: 1 pad_r: 1"),
    "1-D": ((2, 3, 10), "kernel_size: 3 stride: 2"),
    "3-D": ((1, 3, 4, 5, 3), "kernel_size: 2 stride: 2"),
}


class TestPooling(Differentiable):
    type, field = "Pooling", "pooling_param"
    cases = {
        f"{pool}, {name}": Case(shape, f"pool: {pool} {settings}")
        for name, (shape, settings) in WINDOWS.items()
        for pool in ("MAX", "AVE")
    } | {
        "padding never wins": Case(-np.ones((1, 1, 3, 3)), "kernel_size: 3 pad: 2", smooth=False),
        "mask": Case(IMAGE, "kernel_size: 3 stride: 2 pad: 1", tops=2, smooth=False),
        "mask of ties": Case(np.zeros((1, 5, 3, 4, 3)), "kernel_size: 2 pad: 1", tops=2, smooth=False),
        "stochastic, testing": Case(POSITIVE, "pool: STOCHASTIC kernel_size: 3 stride: 2", more="phase: TEST"),
        "stochastic, zeros": Case(0 * POSITIVE, "pool: STOCHASTIC kernel_size: 2", more="phase: TEST", smooth=False),
    }
    mistakes = {
        "kernel_size is missing": Case(IMAGE),
        "stride must not be 0": Case(IMAGE, "kernel_size: 2 stride: 0"),
        "less than the kernel size": Case(IMAGE, "kernel_size: 2 pad: 2"),
        "global_pooling takes no": Case(IMAGE, "global_pooling: true kernel_size: 2"),
        r"\(8, 8\) does not fit into \(7, 9\)": Case(IMAGE, "kernel_size: 8"),
        "a channel axis and at least one more": Case((2, 3), "kernel_size: 1"),
        "in place of the other pads": Case(IMAGE, "kernel_size: 3 pad: 1 pad_l: 1"),
        r"pad \(0, 3\) must be less": Case(IMAGE, "kernel_size: 3 pad_r: 3"),
        "only MAX": Case(IMAGE, "kernel_size: 3 pool: AVE", tops=2),
        "nothing to pool": Case((2, 3, 0, 4), "global_pooling: true"),
    }

    def reference(self, layer, x):
        param, size = layer.param, np.array(x.shape[2:])
        kernel = size if param.global_pooling else setting(param, "kernel_size", len(size))
        stride, pad = setting(param, "stride", len(size), 1), setting(param, "pad", len(size), 0)
        after = pad + np.resize([param.pad_b, param.pad_r], len(size))
        pad = pad + np.resize([param.pad_t, param.pad_l], len(size))
        rounded = np.ceil if param.round_mode == param.CEIL and param.ceil_mode else np.floor
        space = rounded((pad + size + after - kernel) / stride).astype(int) + 1
        space -= (pad + after).any() & ((space - 1) * stride >= size + pad)
        y, axes = np.zeros((*x.shape[:2], *space)), tuple(range(2, x.ndim))
        mask = np.zeros_like(y)
        for place in np.ndindex(*space):
            start = place * stride - pad
            stop = np.minimum(start + kernel, size + after)
            window = x[..., *map(slice, np.maximum(start, 0), stop)]
            if param.pool == param.STOCHASTIC:
                y[..., *place] = (window**2).sum(axes) / np.where(window.sum(axes) > 0, window.sum(axes), np.inf)
            elif param.pool == param.AVE:
                y[..., *place] = window.sum(axes) / (stop - start).prod()
            else:
                y[..., *place] = window.max(axes)
                cells = np.arange(size.prod()).reshape(size)[*map(slice, np.maximum(start, 0), stop)].ravel()
                mask[..., *place] = cells[window.reshape(*x.shape[:2], cells.size).argmax(2)]
        return [y, mask]

    def test_the_first_of_equal_maxima_takes_the_gradient(self, target):
        run = self.build(Case(np.array([[[[0, 1, 1], [1, 1, 1], [1, 0, 0]]]]), "kernel_size: 2"))
        run.forward()
        assert_close(run.backward([[1, 2], [4, 8]])[0][0, 0], [[0, 3, 0], [4, 8, 0], [0, 0, 0]], EXACT)

    def stochastic(self, x, settings):
        return Alone(f'type: "Pooling" phase: TRAIN pooling_param {{ pool: STOCHASTIC {settings} }}', x)

    def test_stochastic_training_picks_in_proportion(self, target):
        run = self.stochastic(np.tile([[0, 1], [2, 5]], (4, 10, 10, 10)), "kernel_size: 2 stride: 2")
        (first,), (second,) = run.forward(), run.forward()
        assert abs(np.bincount(first.astype(int).ravel()) / first.size - np.array([0, 1, 2, 0, 0, 5]) / 8).max() < 0.03
        assert (first != second).any()

    def test_stochastic_backward_goes_to_what_forward_picked(self, target):
        run = self.stochastic(POSITIVE, "kernel_size: 3 stride: 2")
        (x,), (y,) = run.inputs(), run.forward()
        assert_close(run.backward(1)[0], (x[..., None] == y.reshape(2, 5, 1, 1, -1)).sum(-1), EXACT)


class TestSPP(Differentiable):
    type, field = "SPP", "spp_param"
    cases = {
        "three levels": Case((2, 5, 7, 12), "pyramid_height: 3"),
        "averages": Case(IMAGE, "pyramid_height: 2 pool: AVE"),
        "large bins": Case((1, 5, 15, 17), "pyramid_height: 2"),
        "large bins, averages": Case((1, 5, 15, 17), "pyramid_height: 2 pool: AVE"),
        "few channels": Case((2, 3, 7, 12), "pyramid_height: 3"),
        "stochastic": Case(POSITIVE, "pyramid_height: 2 pool: STOCHASTIC", more="phase: TEST"),
        "one level": Case(IMAGE, "pyramid_height: 1"),
    }
    mistakes = {"is missing": Case(IMAGE), "too small for 4 bins": Case((1, 1, 5, 5), "pyramid_height: 3")}

    def reference(self, layer, x):
        levels, size = [], np.array(x.shape[2:])
        for bins in 2 ** np.arange(layer.param.pyramid_height):
            kernel = -(-size // bins)
            given = {"kernel": kernel, "stride": kernel, "pad": (kernel * bins - size + 1) // 2}
            settings = " ".join(f"{name}_h: {h} {name}_w: {w}" for name, (h, w) in given.items())
            pooling = create_layer(f'type: "Pooling" pooling_param {{ pool: {layer.param.pool} {settings} }}')
            levels.append(TestPooling().reference(pooling, x)[0])
        return np.hstack([y.reshape(len(y), math.prod(y.shape[1:])) for y in levels]) if levels[1:] else levels[0]


class TestDeconvolution(Differentiable):
    type, field, tolerance = "Deconvolution", "convolution_param", DOT_PRODUCT
    cases = {
        "doubling": Case(IMAGE, "num_output: 4 kernel_size: 4 stride: 2 pad: 1"),
        "stride beyond the kernel": Case(IMAGE, "num_output: 2 kernel_size: 2 stride: 3 bias_term: false"),
        "dilated, groups": Case((2, 4, 3, 5), "num_output: 6 kernel_size: 3 stride: [2, 1] dilation: 2 group: 2"),
        "FCN's": Case((1, 9, 2, 3), "num_output: 9 kernel_size: 64 stride: 32 bias_term: false"),
        "large stride, depthwise": Case((2, 5, 3, 2), "num_output: 5 group: 5 kernel_size: 16 stride: 8 pad: 4"),
        "large uneven strides": Case((2, 4, 3, 4), "num_output: 6 group: 2 kernel_size: [7, 3] stride: [3, 5] pad: 1"),
        "1-D": Case((2, 3, 5), "num_output: 4 kernel_size: 25 stride: 12 pad: 13"),
        "3-D": Case((1, 2, 2, 3, 2), "num_output: 3 kernel_size: 3 stride: 2"),
    }
    mistakes = {r"pad \(4, 4\) leaves nothing": Case(IMAGE, "num_output: 1 kernel_size: 2 pad: 4")}

    def reference(self, layer, x, weights, bias=0):
        param, taps, size = layer.param, np.array(weights.shape[2:]), np.array(x.shape[2:])
        stride, dilation, pad = window_settings(param, len(taps))
        y = np.zeros((len(x), param.num_output, *(size - 1) * stride + (taps - 1) * dilation + 1))
        for place in np.ndindex(*size):
            groups = zip(np.split(x[..., *place], param.group, 1), np.split(weights, param.group), strict=True)
            start = place * stride
            y[..., *map(slice, start, start + taps * dilation, dilation)] += np.hstack(
                [np.tensordot(a, w, 1) for a, w in groups]
            )
        return y[..., *map(slice, pad, y.shape[2:] - pad)] + np.reshape(bias, (-1, *[1] * len(taps)))


class TestIm2col(Differentiable):
    type, field, tolerance = "Im2col", "convolution_param", EXACT
    cases = {
        "strided, padded": Case(IMAGE, "kernel_size: 3 stride: 2 pad: 1"),
        "rectangular, dilated": Case(IMAGE, "kernel_h: 2 kernel_w: 3 dilation: [3, 2]"),
        "1x1": Case(IMAGE, "kernel_size: 1 stride: 3"),
        "3-D": Case((2, 2, 3, 4, 5), "kernel_size: 2 stride: [1, 2, 1]"),
    }
    mistakes = {"kernel_size is missing": Case(IMAGE), "does not fit": Case(IMAGE, "kernel_size: 8")}

    def reference(self, layer, x):
        taps = setting(layer.param, "kernel_size", x.ndim - 2)
        depth = x.shape[1] * taps.prod()
        return TestConvolution().convolved(layer.param, x, np.eye(depth).reshape(depth, x.shape[1], *taps))
