"""The paired product is as accurate as the plain one, on any input."""

import numpy as np
import pytest

from caffelite.engine import Convolution, Window, linear
from caffelite.engine.cpu import convolution, folding, weight_gradient
from caffelite.engine.ops.convolution import WeightGradient
from tests.engine.running import assert_near, evaluate, steps
from tests.engine.test_windows import naive_convolution


@pytest.fixture(autouse=True)
def always_paired(monkeypatch):
    for module in convolution, folding, weight_gradient:
        monkeypatch.setattr(module, "pairings", lambda depth: (True,))


@pytest.fixture
def operands():
    random = np.random.default_rng(0)
    return np.maximum(random.standard_normal((23, 200), np.float32), 0), random.standard_normal((70, 200), np.float32)


def assert_each_row_is_right(x, w):
    for actual, expected in zip(evaluate(linear, x, w), x.astype(float) @ w.T.astype(float), strict=True):
        assert_near(actual, expected)


def test_these_tests_reach_it(operands):
    assert steps(linear, *operands, learned=(1,)) == ["paired product"]


@pytest.mark.parametrize("depth", [3, 16, 47, 49, 200])
def test_any_depth(operands, depth, cpu_target):
    assert_each_row_is_right(*(array[:, :depth] for array in operands))


def test_few_columns_leave_registers_for_more_rows_than_a_vector_has_lanes(operands, cpu_target):
    x, w = operands
    assert_each_row_is_right(x[:20], w[:4])


def test_rows_and_columns_of_any_scale(operands):
    x, w = operands
    x *= np.geomspace(1e-20, 1e25, len(x), dtype=np.float32)[:, None]
    scales = np.geomspace(1e-10, 1e10, len(w), dtype=np.float32)
    for actual, expected in zip(evaluate(linear, x, w * scales[:, None]), x.astype(float) @ w.T, strict=True):
        assert_near(actual / scales, expected)


@pytest.mark.parametrize("side", [0, 1])
def test_a_huge_element_that_meets_zeros(operands, side):
    operands[side][:, 4:6], operands[1 - side][:, 4:6] = 1e6, 0
    assert_each_row_is_right(*operands)


def test_zero_rows_and_columns_give_exact_zeros(operands):
    x, w = operands
    x[3], w[5] = 0, 0
    y = evaluate(linear, x, w)
    assert not y[3].any() and not y[:, 5].any()


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 1, 199])
def test_what_is_not_finite_stays_in_its_row(operands, special, place):
    x, w = operands
    x[7, place] = special
    y = evaluate(linear, x, w)
    np.testing.assert_array_equal(y[7], special * w[:, place])
    assert_near(np.delete(y, 7, 0), np.delete(x, 7, 0) @ w.T)


def test_windows_are_gathered(cpu_target):
    random = np.random.default_rng(1)
    op = Convolution((Window(3, 2, pad=1),) * 2, (5, 5), groups=2)
    x, w = random.standard_normal((2, 18, 9, 9)), random.standard_normal((40, 9, 3, 3))
    assert_near(evaluate(op, x, w), naive_convolution(op, np.zeros((2, 40, 5, 5)), x, w)[0])


@pytest.mark.parametrize(("images", "channels", "outputs"), [(1, 8, 3), (3, 70, 21), (7, 20, 512)])
def test_a_weight_gradient_with_channels_of_any_scale(images, channels, outputs, cpu_target):
    random, op = np.random.default_rng(2), WeightGradient((Window(1),) * 2, groups=1)
    x, dy = (random.standard_normal((images, n, 7, 5), np.float32) for n in (channels, outputs))
    x[:, 1], dy[:, 2], dy[:, 0, 1:] = 0, 0, 0
    a, b = np.geomspace(1e-12, 1e12, channels), np.geomspace(1e-20, 1e10, outputs)
    actual = evaluate(op, x * a[:, None, None], dy * b[:, None, None])[:, :, 0, 0]
    assert_near(actual / np.outer(b, a), np.einsum("nohw,nchw->oc", dy, x, dtype=float))
    assert not actual[:, 1].any() and not actual[2].any()
