"""The product that skips zeros gives what the plain one does, wherever the zeros are."""

import numpy as np
import pytest

from caffelite.engine import Convolution, Pool, Window, concatenate, linear, maximum, minimum, where
from tests.engine.running import assert_near, evaluate, steps
from tests.engine.test_windows import naive_convolution

SKIPPING = {"preferred": ("skipping product",)}


def masked(x):
    """The same values, in a form in which the planner expects zeros."""
    return where(x, x, 0)


def sparse_linear(x, w):
    return linear(masked(x), w)


@pytest.fixture
def operands():
    random = np.random.default_rng(0)
    return np.maximum(random.standard_normal((23, 200), np.float32), 0), random.standard_normal((70, 200), np.float32)


@pytest.mark.parametrize(("depth", "columns"), [(25, 1), (64, 128), (65, 300), (200, 70)])
def test_it_rounds_as_the_plain_product_does(depth, columns, cpu_target):
    random = np.random.default_rng(1)
    x, w = random.standard_normal((40, depth)), random.standard_normal((columns, depth))
    x *= random.random(x.shape) < np.linspace(0, 1, len(x))[:, None]  # from a row of zeros to one without any
    assert "skipping product" in steps(sparse_linear, x, w, **SKIPPING)
    np.testing.assert_array_equal(evaluate(sparse_linear, x, w, **SKIPPING), evaluate(linear, x, w))


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_stays_in_its_row(operands, special):
    x, w = operands
    x[7, 199] = special
    y = evaluate(sparse_linear, x, w, **SKIPPING)
    np.testing.assert_array_equal(y[7], special * w[:, 199])
    assert_near(np.delete(y, 7, 0), np.delete(x, 7, 0) @ w.T)


def test_windows_and_groups_with_an_epilogue(cpu_target):
    random = np.random.default_rng(2)
    op = Convolution((Window(3, 2, pad=1), Window(2, dilation=2)), (5, 7), groups=2)
    x, w, z = (random.standard_normal(shape) for shape in [(2, 140, 9, 9), (40, 70, 3, 2), (2, 40, 5, 7)])
    expected = naive_convolution(op, z, np.maximum(x, 0), w)[0] + z
    y = evaluate(lambda x, w, z: op(maximum(x, 0), w) + z, x, w, z, channels_last=True, **SKIPPING)
    assert_near(y, expected)


BEFORE = {
    "a ReLU": (lambda x: maximum(x, 0), True),
    "a ReLU6": (lambda x: minimum(maximum(x, 0), 6), True),
    "joined ReLUs": (lambda x: concatenate([maximum(x[:, :100], 0), maximum(-x[:, 100:], 0)], 1), True),
    "a mask": (lambda x: where(x > 1, x, 0), True),
    "nothing": (lambda x: x, False),
    "a floor": (lambda x: maximum(x, -1), False),
    "an average": (lambda x: Pool(True, (Window(3, pad=1),) * 2, (14, 14), (1, 1))(maximum(x, 0)), False),
}


@pytest.mark.parametrize(("before", "skips"), BEFORE.values(), ids=BEFORE)
def test_it_is_chosen_where_zeros_are_expected(before, skips):
    op, x, w = Convolution((Window(1),) * 2, (14, 14)), np.ones((1, 256, 14, 14)), np.ones((256, 256, 1, 1))
    algorithms = steps(lambda x, w: op(before(x), w), x, w, learned=(1,), channels_last=True)
    assert ("skipping product" in algorithms) == skips


@pytest.mark.parametrize("columns", [20, 112, 300])
@pytest.mark.parametrize("share", [0.1, 1], ids=["sparse", "dense"])
def test_a_task_goes_by_the_zeros_that_it_finds(share, columns, cpu_target):
    """A NaN among the weights shows the way taken: it is skipped with the zero that it meets, or it is not."""
    random, op = np.random.default_rng(3), Convolution((Window(3), Window(1)), (7, 5))
    x, w = random.random((2, 67, 9, 5)) + 1, random.standard_normal((columns, 67, 3, 1))
    x *= random.random(x.shape) < share
    x[:, 0] = 0
    plain = evaluate(op, x, w, preferred=("direct sums",))
    arguments, preferred = (lambda x, w: op(masked(x), w), x, w), ("direct sums", "skipping product")
    np.testing.assert_array_equal(evaluate(*arguments, preferred=preferred), plain)
    w[:, 0] = np.nan
    assert np.isnan(evaluate(*arguments, preferred=preferred)).all() == (share == 1)
