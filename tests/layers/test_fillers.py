import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from caffelite.errors import DefinitionError
from caffelite.layers.fillers import check, fill
from caffelite.proto.caffe_pb2 import FillerParameter as Filler

SHAPE = (100, 40, 2, 3, 4)  # fan-in 960, fan-out 2400
FANS = {"FAN_IN": 960, "FAN_OUT": 2400, "AVERAGE": 1680}
TYPES = ["constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball"]

# The filler, and the mean, the standard deviation and the largest distance from the mean that it should give.
DISTRIBUTIONS = {
    "uniform": (Filler(type="uniform", min=1, max=7), 4, math.sqrt(3), 3),
    "gaussian": (Filler(type="gaussian", mean=5, std=2), 5, 2, math.inf),
    **{f"xavier {k}": (Filler(type="xavier", variance_norm=k), 0, n**-0.5, (3 / n) ** 0.5) for k, n in FANS.items()},
    **{f"msra {k}": (Filler(type="msra", variance_norm=k), 0, (2 / n) ** 0.5, math.inf) for k, n in FANS.items()},
}


@pytest.mark.parametrize(("filler", "mean", "std", "reach"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_distribution(filler, mean, std, reach):
    values = fill(SHAPE, filler, 1)
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.01)
    assert abs(values - mean).max() <= np.float32(reach)
    assert_array_equal(values, fill(SHAPE, filler, 1))
    assert not np.array_equal(values, fill(SHAPE, filler, 2))


@pytest.mark.parametrize("shape", [(), (3,), (0, 2), (2, 3, 4)])
@pytest.mark.parametrize("kind", TYPES)
def test_any_shape_gives_a_writable_float32_array(kind, shape):
    values = fill(shape, Filler(type=kind), 0)
    assert (type(values), values.shape, values.dtype, values.flags.writeable) == (np.ndarray, shape, np.float32, True)


def test_constant():
    assert fill((2,), Filler(), 0).tolist() == [0, 0]
    assert fill((2,), Filler(value=1.5), 0).tolist() == [1.5, 1.5]


def test_sparse_gaussian():
    assert (fill(SHAPE, Filler(type="gaussian", sparse=15), 0) != 0).mean() == pytest.approx(0.15, abs=0.005)


def test_positive_unitball():
    values = fill((3, 4, 5), Filler(type="positive_unitball"), 0)
    assert values.min() > 0
    assert_allclose(values.sum(axis=(1, 2)), 1, rtol=1e-6)


@pytest.mark.parametrize("tent", [[1], [0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear(tent):
    size = len(tent)
    assert (fill((2, 3, size), Filler(type="bilinear"), 0) == tent).all()
    assert (fill((2, 3, size, size), Filler(type="bilinear"), 0) == np.outer(tent, tent)).all()


@pytest.mark.parametrize(
    ("filler", "message"),
    [
        (Filler(type="Xavier"), "Unknown filler name: Xavier. Did you mean 'xavier'"),
        (Filler(type="xavier", sparse=1), "only the gaussian filler"),
        (Filler(type="gaussian", sparse=3), "the 2 outputs"),
        (Filler(type="gaussian", std=-1), "negative"),
        (Filler(type="uniform", min=2), "above its max"),
        (Filler(type="bilinear"), r"shape is \(2, 3\)"),
    ],
)
def test_a_bad_filler_is_explained(filler, message):
    with pytest.raises(DefinitionError, match=message):
        check((2, 3), filler)
    with pytest.raises(DefinitionError, match=message):
        fill((2, 3), filler, 0)
