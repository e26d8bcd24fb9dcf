import numpy as np
import pytest

from caffelite import Net
from caffelite.engine import callback, exp
from caffelite.layers import OpLayer
from caffelite.testing import ELEMENTWISE, Tolerance, assert_close
from caffelite.testing.fixtures import on_torch
from tests.net.definitions import FORCED, given, layer


def ranks_and_total(x):
    return x.argsort(axis=1).argsort(axis=1), x.sum()


class Ranked(OpLayer, type="TestRanked", bottoms=1, tops=1):
    """Its callback reads a view that is not dense, and stands between ops."""

    def value(self, x):
        view = exp(x).transpose(0, 3, 2, 1)[:, 1:]
        ranks, total = callback(ranks_and_total, [view.shape, ()], view)
        return view * ranks + total


NET = FORCED + given("x", 2, 3, 4, 5) + layer("ranked", "TestRanked", "x", "y") + layer("out", "Power", "y", "z")


def check(net, shape, tolerance):
    x = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
    net.blobs["x"].reshape(*shape)
    view = np.exp(x, dtype=np.float64).transpose(0, 3, 2, 1)[:, 1:]
    ranks, total = ranks_and_total(view)
    assert_close(net.forward(x=x)["z"], view * ranks + total, tolerance)
    assert_close(net.blobs["y"].data, view * ranks + total, tolerance)
    dx = net.backward(z=np.ones(view.shape))["x"]
    assert_close(dx.transpose(0, 3, 2, 1)[:, 1:], view * ranks, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", ELEMENTWISE), ("f64", Tolerance(absolute=1e-11))])
def test_it_serves_any_shape_and_passes_no_gradient(precision, tolerance):
    net = Net(NET, precision=precision)
    for shape in (2, 3, 4, 5), (3, 3, 2, 4), (4, 3, 5, 7), (0, 3, 2, 2), (1, 3, 1, 2):
        check(net, shape, tolerance)


def test_it_runs_on_a_device_of_pytorch():
    with on_torch("torch-cpu"):
        check(Net(NET), (2, 3, 4, 5), ELEMENTWISE)
