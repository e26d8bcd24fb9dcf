"""Pointwise ops, reductions and views against NumPy, and what gets fused."""

import numpy as np
import pytest

from caffelite import engine
from caffelite.engine import Convolution, Window, affine, concatenate, maximum, pad, uniform
from caffelite.kernels.costs import Caches
from tests.engine.running import assert_near, evaluate, steps, with_gradients

random = np.random.default_rng(0)
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -3e38, 88.7, -103.0]
WIDE = np.float32([*SPECIAL, *np.linspace(-90, 90, 3001), *np.geomspace(1e-38, 1e38, 3001), *np.linspace(-2, 2, 3001)])

FUNCTIONS = {
    "exp": (engine.exp, np.exp),
    "log": (engine.log, np.log),
    "tanh": (engine.tanh, np.tanh),
    "sigmoid": (engine.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "sqrt": (engine.sqrt, np.sqrt),
    "truncate": (engine.truncate, np.trunc),
    "relu": (lambda x: maximum(x, 0), lambda x: np.maximum(x, 0)),
    "cube": (lambda x: x**3, lambda x: x**3),
}


@pytest.mark.parametrize(("ours", "numpys"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_are_accurate_over_the_whole_range(ours, numpys, target):
    with np.errstate(all="ignore"):
        expected = numpys(WIDE.astype(float)).astype(np.float32)
    np.testing.assert_allclose(evaluate(ours, WIDE), expected, rtol=4e-7, atol=1e-38)


@pytest.mark.parametrize("exponent", [0, 0.25, -0.75, 0.3, 1.5, -2, 7])
def test_powers_and_their_gradients(exponent):
    x = random.uniform(0.1, 5, 50)
    y = evaluate(lambda x: x**exponent, x)
    np.testing.assert_allclose(y, x**exponent, rtol=2e-6)
    if exponent:
        _, dx = evaluate(with_gradients(lambda x: x**exponent), np.ones(50), x)
        np.testing.assert_allclose(dx, exponent * x ** (exponent - 1), rtol=2e-6)


@pytest.mark.parametrize("fold", ["sum", "max", "min"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("axes", [(1,), (0, 2, 3), (2, 3), (0, 1, 2, 3), (0,)], ids=str)
def test_reductions(fold, channels_last, axes, target):
    x = 1 + random.standard_normal((5, 35 if fold == "sum" else 64, 19, 13))
    y = evaluate(lambda x: getattr(x * 2, fold)(axes) + 1, x, channels_last=channels_last)
    assert_near(y, getattr(x * 2, fold)(axes, keepdims=True) + 1)


@pytest.mark.parametrize("seed", range(25))
def test_chains_of_views_and_their_gradients(seed):
    draw = np.random.default_rng(seed)
    shape = tuple(map(int, draw.choice([1, 2, 3, 6, 20, 33], 4)))
    changes, numbers = [], np.arange(np.prod(shape)).reshape(shape)
    for kind in draw.integers(3, size=4):
        if kind == 0:
            changes.append(lambda x, axes=tuple(map(int, draw.permutation(numbers.ndim))): x.transpose(*axes))  # noqa: B008
        elif kind == 1:
            index = tuple(slice(int(draw.integers(n)), None, int(draw.choice([1, 1, 2, -1]))) for n in numbers.shape)
            changes.append(lambda x, index=index: x[index])
        else:
            changes.append(lambda x, sizes=tuple(map(int, draw.permutation(numbers.shape))): x.reshape(*sizes))  # noqa: B008
        numbers = changes[-1](numbers)

    def function(x):
        x = x + 1
        for change in changes:
            x = change(x)
        return x

    x, dy = draw.standard_normal(shape), draw.standard_normal(numbers.shape)
    y, dx = evaluate(with_gradients(function), dy, x, channels_last=seed % 2)
    assert_near(y, x.ravel()[numbers] + 1)
    assert_near(dx, np.bincount(numbers.ravel(), dy.ravel(), x.size).reshape(shape))


@pytest.mark.parametrize("shape", [(3, 5), (16, 16), (100, 259)], ids=str)
def test_transposition(shape, target):
    x = random.standard_normal((2, *shape), np.float32)
    np.testing.assert_array_equal(evaluate(lambda x: x.transpose(0, 2, 1), x), x.transpose(0, 2, 1))


def test_one_tensor_can_be_in_several_places():
    x = random.standard_normal((2, 5, 3, 3))

    def function(x):
        y = x * 2
        both = concatenate([y, x, y], 1)
        return [y, y, pad(both, 2, [1, -1], [5, 2], fill=7), concatenate([both, y], 1)]

    y, again, padded, longer = evaluate(function, x, channels_last=True)
    both = np.concatenate([2 * x, x, 2 * x], 1)
    y[...] = 0
    assert_near(again, 2 * x)
    assert_near(padded, np.pad(both[..., 1:], [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=7))
    assert_near(longer, np.concatenate([both, 2 * x], 1))


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (2, 3, 9, 5), (2, 20, 13, 11)])
@pytest.mark.parametrize("last", [False, True])
def test_a_mask_of_noise_is_the_same_in_every_layout(shape, last):
    order = (0, 2, 3, 1) if len(shape) == 4 else tuple(range(len(shape)))
    back, x = tuple(map(order.index, range(len(shape)))), np.ones(shape)
    stream = evaluate(uniform, x.ravel(), [1, 2]).reshape(x.transpose(order).shape).transpose(back)

    def masked(x, seed):
        x = x.transpose(*back) if last else x
        return x * (uniform(x, seed) > 0.5)

    assert np.array_equal(evaluate(masked, x.transpose(order) if last else x, [1, 2]), stream > 0.5)


def test_noise_is_uniform_and_decided_by_its_seed():
    like = np.zeros((7, 33, 20, 20))
    a, b, c = (evaluate(uniform, like, seed) for seed in ([1, 2], [1, 2], [1, 3]))
    np.testing.assert_array_equal(a, b)
    assert 0 <= a.min() < a.max() < 1
    np.testing.assert_allclose(np.histogram(a, 10)[0], a.size / 10, rtol=0.04)
    assert abs(np.corrcoef(a.ravel(), c.ravel())[0, 1]) < 0.01


def test_a_long_chain_is_cut_into_formulas():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    np.testing.assert_array_equal(evaluate(chain, np.zeros(5)), 3000)


class TestFusion:
    conv = Convolution((Window(1),) * 2, (6, 6))
    arrays = tuple(random.standard_normal(shape) for shape in [(1, 16, 6, 6), (16, 16, 1, 1), (1, 16, 1, 1)])

    def steps(self, function):
        return steps(lambda *xs: function(*xs).transpose(0, 2, 3, 1), *self.arrays, learned=(1, 2), channels_last=True)

    def test_bias_normalisation_residual_and_activation_join_the_convolution(self):
        def block(x, w, c):
            return maximum(affine(affine(affine(self.conv(x, w), shift=c), c * c, -c), c, c) + x, 0)

        assert self.steps(block) == ["product"]

    def test_a_concatenation_is_written_in_place(self):
        def block(x, w, c):
            return concatenate([maximum(self.conv(x, w), 0), self.conv(x, w * c)], 1)

        assert self.steps(block) == ["product", "product"]


@pytest.mark.parametrize("columns", [64, 37])
def test_a_map_that_outgrows_the_caches_gives_the_same(target, columns):
    """The row of biases keeps the rows apart, so that only some of them are aligned."""
    x, bias = (np.random.default_rng(0).standard_normal((rows, columns), np.float32) for rows in (900, 1))
    assert np.array_equal(evaluate(lambda x, bias: x + bias, x, bias, caches=Caches(l3=1024)), x + bias)
