"""Planned for many threads, heavy steps get many tasks, and give the bits that they give on one thread."""

import re

import numpy as np
import pytest

from caffelite.engine import Convolution, Window, maximum
from caffelite.ir.ops.convolution import WeightGradient
from caffelite.kernels.machine import Machine
from tests.engine.running import evaluate


@pytest.fixture
def on_threads(monkeypatch, capsys):
    """Gives the result of a function of tensors, and the tasks of its step with this algorithm."""
    monkeypatch.setenv("CAFFELITE_DEBUG", "plan")

    def run(threads, algorithm, function, *arrays):
        result = evaluate(function, *arrays, threads=threads, preferred=(algorithm,))
        return result, int(re.search(rf"{re.escape(algorithm)}.* in (\d+) task", capsys.readouterr().err)[1])

    return run


@pytest.mark.parametrize(("size", "algorithm"), [(1, "gradient F(1x1"), (3, "gradient F(4x4")])
def test_a_weight_gradient(size, algorithm, on_threads):
    random, op = np.random.default_rng(0), WeightGradient((Window(size, pad=size // 2),) * 2, 1)
    x, dy = random.standard_normal((2, 192, 12, 12)), random.standard_normal((2, 200, 12, 12))
    x[:, 40, 6], dy[:, :50, 5:8] = 1e7, 0  # some cells, and only some, must be summed again directly
    (expected, few), (actual, many) = (on_threads(threads, algorithm, op, x, dy) for threads in (1, 64))
    np.testing.assert_array_equal(actual, expected)
    assert few <= 4 and many >= 24


def test_an_inner_product_of_one_row(on_threads):
    def layer(x, weights):
        return Convolution((), (), 1)(maximum(x, 0), weights)

    random = np.random.default_rng(0)
    arrays = random.standard_normal((1, 2048)), random.standard_normal((1000, 2048))
    (expected, few), (actual, many) = (on_threads(threads, "few-row", layer, *arrays) for threads in (1, 64))
    np.testing.assert_array_equal(actual, expected)
    assert (few, many) == (2, 63)


def test_a_convolution_of_one_patch_and_one_panel(on_threads):
    random, op = np.random.default_rng(0), Convolution((Window(3),) * 2, (4, 4))
    arrays = random.standard_normal((1, 100, 6, 6)), random.standard_normal((4 * Machine.here().lanes, 100, 3, 3))
    (expected, few), (actual, many) = (on_threads(threads, "winograd F(4x4", op, *arrays) for threads in (1, 64))
    np.testing.assert_array_equal(actual, expected)
    assert (few, many) == (1, 2)
