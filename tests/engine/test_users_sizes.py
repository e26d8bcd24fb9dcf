"""A user's layer may do with a size whatever it does with an int."""

import copy
import functools
import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

from caffelite import TRAIN, Net
from caffelite.engine import ceil_div, constant, full, larger, positions, smaller, sqrt, where
from caffelite.errors import ShapeError
from caffelite.layers import OpLayer
from caffelite.testing import ELEMENTWISE, assert_close
from tests.layers.harness import Alone
from tests.net.definitions import given, layer

SHAPES = (2, 3, 4, 5), (3, 3, 6, 7), (4, 3, 9, 6), (2, 3, 7, 7), (1, 3, 1, 12), (3, 3, 6, 7), (5, 3, 11, 2)
FACTORS = {
    # Each is a function of x's shape that gives a number, or an array for its last axis.
    "a size": lambda shape: shape[2],
    "arange": lambda shape: np.arange(shape[3]),
    "linspace": lambda shape: np.linspace(0, 1, shape[3]),
    "a list": lambda shape: [2] * shape[3],
    "a loop": lambda shape: sum(range(shape[2])),
    "a root": lambda shape: shape[2] ** 0.5,
    "an exponent": lambda shape: 2 ** shape[2],
    "a quotient": lambda shape: shape[2] / shape[3],
    "math": lambda shape: math.log(shape[2]) + math.ceil(shape[3]) + math.trunc(shape[0]) + math.gcd(*shape),
    "NumPy": lambda shape: np.prod(shape[2:]) + np.sqrt(shape[3]) + np.float32(2) * shape[0],
    "a NumPy integer": lambda shape: np.int64(3) * shape[2] + (shape[3] - np.int32(1)),
    "a dict": lambda shape: {4: 0.5, 9: 0.25}.get(shape[2], 3),
    "a set": lambda shape: len(set(shape)),
    "a cache": functools.cache(lambda shape: shape[2] + 1),
    "a tuple's item": lambda shape: (1, 2, 3)[shape[2] % 3],
    "min and max": lambda shape: min(shape[2:]) * 100 + max(shape),
    "a branch": lambda shape: 2 if shape[2] == shape[3] else 3 if shape[2] % 2 else 4,
    "signs": lambda shape: abs(shape[2] - shape[3]) + +shape[0] + -shape[2] // 2,
    "bits": lambda shape: (shape[2] >> 1) + (1 << shape[0]) + (shape[3] & 1) + (4 | shape[2]) + (~shape[2] ^ 3),
    "an int's methods": lambda shape: shape[2].bit_length() + shape[3].real,
    "a fraction": lambda shape: float(Fraction(1, 3) * shape[2]),
    "isinstance": lambda shape: shape[2] if isinstance(shape[2], int) else -1,
    "an f-string": lambda shape: float(f"{shape[2]}.{shape[3]:02}"),
    "str": lambda shape: int(str(shape[2])),
    "a shape's text": lambda shape: sum(map(ord, str(shape))),
    "JSON": lambda shape: len(json.dumps(shape)),
    "a copy": lambda shape: copy.deepcopy(shape)[2] + pickle.loads(pickle.dumps(shape))[3],
}


class Times(OpLayer):
    def value(self, x):
        return x * self.factor(x.shape)


def check_at_every_size(layer, factor):
    """That the layer multiplies by `factor(shape)`, both ways."""
    run = Alone('type: "Power"', SHAPES[0])
    run.layer = layer
    layer.setup(run.bottom, run.top)
    for shape in SHAPES:
        x = run.random.normal(size=shape).astype(np.float32)
        run.bottom[0].reshape(*shape)
        run.bottom[0].data[...] = x
        layer.forward(run.bottom, run.top)
        assert_close(run.top[0].data, x * factor(shape), ELEMENTWISE)
        assert_close(run.backward(x)[0], x * factor(shape), ELEMENTWISE)


@pytest.mark.parametrize("factor", FACTORS.values(), ids=FACTORS)
def test_what_a_layer_makes_of_a_shape_is_right_at_every_size(factor):
    layer = Times()
    layer.factor = factor
    check_at_every_size(layer, factor)


def test_a_size_beside_a_tensor_is_planned_once_and_rounds_as_an_int_does():
    class Fading(OpLayer, type="FadingWithSize"):
        traces = 0

        def value(self, x):
            self.traces += 1
            *_, height, width = x.shape
            y = (x / height + width) * positions(x.shape, 3) / sqrt(constant(larger(width - 1, 1)))
            return y[:, :, : ceil_div(height, 2), smaller(width, 3) - 1 :]

    def new_net():
        return Net(given("x", *SHAPES[0]) + layer("y", "FadingWithSize", "x"), TRAIN)

    def run(net, shape):
        net.blobs["x"].reshape(*shape)
        return net.forward(x=np.random.default_rng(0).normal(size=shape))["y"].tobytes()

    net = new_net()
    run(net, SHAPES[0])
    run(net, SHAPES[1])
    traces = net.layers[1].traces
    for shape in (4, 3, 9, 6), (2, 3, 7, 7), (5, 3, 11, 13):
        assert run(net, shape) == run(new_net(), shape)
    assert net.layers[1].traces == traces


def largest_zero(x):
    """Of a few zeros of either sign, among negative numbers."""
    return where(abs(x) < 0.1, x * 0, -1).max([2, 3])


def sum_of_a_part(x):
    """The slice is whole at 40 x 41, where the reshapes around it merge."""
    n, c, h, w = x.shape
    return x.transpose(0, 1, 3, 2).reshape(n, c, w * h)[:, :, : 40 * 41].reshape(n, c, 41, 40).sum([2, 3])


@pytest.mark.parametrize(("formula", "earlier"), [(largest_zero, (5, 6)), (sum_of_a_part, (50, 60))])
def test_the_order_of_terms_does_not_follow_earlier_sizes(formula, earlier):
    class Formula(OpLayer, type=f"Formula_{formula.__name__}"):
        value = staticmethod(formula)

    def last_result(*heights):
        net = Net(given("x", 1, 8, 50, 51) + layer("y", f"Formula_{formula.__name__}", "x"), TRAIN)
        for height in heights:
            net.blobs["x"].reshape(1, 8, height, height + 1)
            y = net.forward(x=np.random.default_rng(0).normal(size=net.blobs["x"].shape))["y"]
        return y.tobytes()

    assert last_result(*earlier, 40) == last_result(40)


def test_len_is_the_batch():
    class Counting(OpLayer):
        def value(self, x):
            return x * len(x)

    check_at_every_size(Counting(), lambda shape: shape[0])


def test_a_layer_may_keep_tables_by_size():
    class Cached(OpLayer):
        tables = {}

        def value(self, x):
            width = x.shape[3]
            if width not in self.tables:
                self.tables[width] = constant(np.arange(width)) * full((width,), width) * x.shape[3]
            return x * self.tables[width]

    check_at_every_size(Cached(), lambda shape: np.arange(shape[3]) * shape[3] ** 2)


def test_a_layer_may_keep_its_last_shape():
    class Remembering(OpLayer):
        shape = None

        def value(self, x):
            if x.shape != self.shape:
                self.shape, self.area = x.shape, x.shape[2] * x.shape[3]
            return x.reshape(*self.shape) / self.area * (self.shape[2] + x.shape[3])

    check_at_every_size(Remembering(), lambda shape: (shape[2] + shape[3]) / (shape[2] * shape[3]))


def test_a_layer_may_keep_a_size_from_an_earlier_pass():
    class Relative(OpLayer):
        first_other = None

        def value(self, x):
            if self.first_other is None and x.shape != SHAPES[0]:
                self.first_other = x.shape[2]
            return x * (x.shape[2] - (self.first_other or 0))

    layer = Relative()
    check_at_every_size(layer, lambda shape: shape[2] - (shape != SHAPES[0]) * SHAPES[1][2])
    assert (layer.first_other + 1, layer.first_other < 7, [0] * layer.first_other) == (7, True, [0] * 6)


@pytest.mark.parametrize("complain", [ShapeError, ValueError, RuntimeError, ZeroDivisionError])
def test_a_layers_own_error_shows_the_real_sizes(complain):
    class Picky(OpLayer, type="PickyAboutHeight"):
        def value(self, x):
            if x.shape[2] > 8:
                raise complain(f"{x.shape} is too high")
            return x + 1

    net = Net(given("x", *SHAPES[0]) + layer("y", "PickyAboutHeight", "x"), TRAIN)
    for shape in SHAPES[:2]:
        net.blobs["x"].reshape(*shape)
        net.forward()
    net.blobs["x"].reshape(*SHAPES[2])
    with pytest.raises(complain, match=r"\(4, 3, 9, 6\) is too high"):
        net.forward()


@pytest.mark.parametrize("repeats", [1, 40])
def test_a_size_that_is_kept_outside_the_layer_is_refused(repeats):
    heights = []

    class Hoarding(OpLayer, type="HoardingHeights"):
        def value(self, x):
            heights.append(x.shape[2])
            return x + full((earlier[0],), 1).sum() if earlier else x + 1

    def run(shape, times=1):
        net.blobs["x"].reshape(*shape)
        for _ in range(times):
            net.forward()

    earlier = []
    net = Net(given("x", *SHAPES[0]) + layer("y", "HoardingHeights", "x"), TRAIN)
    run(SHAPES[0])
    run(SHAPES[1])
    earlier.append(heights[-1])
    with pytest.raises(RuntimeError, match=r"outlived its trace|guards are complete"):
        run(SHAPES[1] if repeats > 1 else (1, 3, 8, 9), repeats)
