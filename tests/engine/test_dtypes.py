"""Narrow types round as their definitions say, and products in them are exact."""

import numpy as np
import pytest

from caffelite.engine import Convolution, Window
from caffelite.engine.cpu.primitives import Copy
from caffelite.ir.dtypes import BF16, BIASED8, F16, INT8, INT16, NARROW_DTYPES, SKEWED8, UINT8
from caffelite.ir.ops.narrowing import diffused, narrowed, quantized, widened
from tests.engine.running import assert_near, evaluate
from tests.engine.test_windows import naive_convolution


def nearest(x, dtype):
    x = np.float32(x)
    if dtype.limits:
        return np.clip(np.rint(np.nan_to_num(x, nan=dtype.limits[0])), *dtype.limits)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == F16:
            return x.astype(np.float16).astype(np.float32)
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.rint(fraction * 256) / 256, exponent)


@pytest.mark.parametrize("stored", [False, True], ids=["in registers", "through memory"])
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=lambda dtype: dtype.name)
def test_rounding(dtype, stored, cpu_target):
    sizes = np.geomspace(1e-9, 1e6, 4001)
    special = [0, np.inf, -np.inf, np.nan, 65504, 65519, 65520, 3.4e38, 2**-25, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]
    x = np.float32([*special, *sizes, *-sizes, *np.arange(-300, 300, 0.5)])
    y = evaluate(lambda x: (Copy((0,)) if stored else lambda y: y)(narrowed(x, dtype)) * 2, x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, 2 * nearest(x, dtype))


CONVOLUTIONS = {
    "pointwise": (1, 32, 70, Window(1)),
    "padded, with channels to spare": (1, 18, 20, Window(3, 2, pad=1)),
    "a photo": (1, 3, 16, Window(5, pad=2)),
    "a photo in small windows": (1, 3, 16, Window(3, 2)),
    "groups": (2, 8, 5, Window(3, dilation=2, pad=1)),
    "groups that split a word": (2, 3, 5, Window(3)),
    "depthwise": (19, 1, 1, Window(3, pad=1)),
}


@pytest.mark.parametrize("dtype", [BF16, F16, UINT8, BIASED8, SKEWED8, INT16], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize(("groups", "channels", "columns", "window"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolution_computes_on_rounded_inputs_and_weights(groups, channels, columns, window, dtype, cpu_target):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, groups * channels, 9, 9), np.float32)
    w = random.standard_normal((groups * columns, channels, window.size, window.size), np.float32)
    op = Convolution((window,) * 2, ((9 + 2 * window.pad - window.extent) // window.stride + 1,) * 2, groups)
    if dtype.limits:
        step, most = 4 / (dtype.limits[1] + 1 - dtype.limits[0]), 2 ** (8 * dtype.itemsize - 1) - 1
        steps = np.abs(w).max((1, 2, 3), keepdims=True) / np.float32(most)
        y = evaluate(lambda x, w: op(quantized(x, dtype, step, powers_of_two=False), w), x, w)
        x, w = nearest(x / step, dtype) * step, np.rint(w / steps) * steps
    else:
        y = evaluate(lambda x, w: op(narrowed(x, dtype), w), x, w)
        x, w = nearest(x, dtype), nearest(w, dtype)
    assert_near(y, naive_convolution(op, y, x.astype(float), w)[0])


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 1])
@pytest.mark.parametrize("dtype", [BF16, UINT8], ids=lambda dtype: dtype.name)
def test_a_large_inner_product_takes_any_share_of_inputs_that_are_not_zero(dtype, share):
    random = np.random.default_rng(0)
    x = np.float32(random.integers(1, 256, (1, 4099)) * (random.random(4099) < share))
    w = np.float32(random.integers(-127, 128, (1001, 4099)))
    w[:, 0] = 127  # so that each step is 1, and neither type rounds anything
    rounded = (lambda x: quantized(x, dtype, 1, powers_of_two=False)) if dtype.limits else lambda x: narrowed(x, dtype)
    assert_near(evaluate(lambda x, w: Convolution((), (), 1)(rounded(x), w), x, w), x.astype(float) @ w.T)


@pytest.mark.parametrize("taps", [(), (1, 1), (2,), (3, 3), (7, 7), (2, 3, 3)], ids=str)
def test_diffusion_keeps_every_running_sum_of_a_kernel_within_half_a_step(taps):
    w = np.random.default_rng(0).uniform(-126, 126, (5, 3, *taps)).astype(np.float32)
    integers = evaluate(lambda w: widened(diffused(w, INT8)), w)
    np.testing.assert_array_equal(integers, np.rint(integers))
    assert np.abs((integers - w).reshape(5, 3, -1).cumsum(2)).max() < 0.5001
