"""Weights from a file are held once, packed, and come back whole for whoever needs them."""

import gc
import weakref
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import TEST, Net
from caffelite.engine.cpu.preparation import Preparation
from caffelite.engine.memory import Memory
from tests.engine.interruptions import interrupted, time_out

NET = """
    force_backward: true
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 24, 9, 9] } } }
    layer { name: "w" bottom: "x" top: "y" %s }
"""
FILLED = 'weight_filler { type: "xavier" }'
LAYERS = {
    "inner product": f'type: "InnerProduct" inner_product_param {{ num_output: 21 {FILLED} }}',
    "transposed": f'type: "InnerProduct" inner_product_param {{ num_output: 21 transpose: true {FILLED} }}',
    "winograd": f'type: "Convolution" convolution_param {{ num_output: 85 kernel_size: 3 {FILLED} }}',
    "strided": f'type: "Convolution" convolution_param {{ num_output: 45 kernel_size: 5 stride: 2 {FILLED} }}',
    "groups": f'type: "Convolution" convolution_param {{ num_output: 1402 kernel_size: 1 group: 2 {FILLED} }}',
}
X = np.random.default_rng(0).standard_normal((5, 24, 9, 9), np.float32)


@pytest.fixture
def twins(tmp_path):
    """Gives a function that loads a net, and the net that saved its weights."""

    def make(layer, precision="f32"):
        caffelite.set_random_seed(0)
        original = Net(NET % layer, TEST, precision=precision)
        original.save(tmp_path / "weights")
        return lambda: Net(NET % layer, TEST, weights=tmp_path / "weights", precision=precision), original

    return make


def weights(net):
    return net.params["w"][0]


def copies(size):
    gc.collect()
    return sum(type(memory) is Memory and memory.size == size for memory in gc.get_objects())


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_plain_weights_go_with_the_first_pass(twins, layer):
    load, original = twins(layer)
    net, size = load(), 4 * weights(original).count
    del original
    before = copies(size)
    net.forward()
    assert copies(size) == before - 1


@pytest.mark.parametrize("precision", ["f32", "f64", "bf16"])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_they_come_back_for_other_passes_and_for_users(twins, layer, precision):
    load, original = twins(layer, precision)
    net = load()
    for x in X[:1], X:
        for each in net, original:
            each.blobs["x"].reshape(x.shape)
        assert_array_equal(net.forward(x=x)["y"], original.forward(x=x)["y"])
    if precision != "bf16":
        dy = np.ones_like(net.blobs["y"].data)
        assert_array_equal(net.backward(y=dy)["x"], original.backward(y=dy)["x"])
    assert_array_equal(weights(net).data, weights(original).data)
    for each in net, original:
        weights(each).data[1] *= 2
    assert_array_equal(net.forward()["y"], original.forward()["y"])


def test_weights_that_have_shrunk_keep_the_rest(twins):
    load, original = twins(LAYERS["inner product"])
    small, shape = Net(NET % LAYERS["inner product"].replace("21", "10"), TEST), weights(original).shape
    weights(small).copy_from(weights(load()))
    weights(small).reshape(10, shape[1])
    small.forward()
    weights(small).reshape(shape)
    assert_array_equal(weights(small).data, weights(original).data)


@pytest.mark.parametrize("times_out", [False, True])
def test_a_read_or_a_timeout_in_the_first_pass_loses_nothing(twins, times_out):
    load, original = twins(LAYERS["inner product"])
    expected = original.forward(x=X[:1])["y"]
    for moment in count(step=101):
        net = load()
        with interrupted(moment, time_out if times_out else weights(net).peek) as outcome:
            net.forward(x=X[:1])
        assert_array_equal(net.forward(x=X[:1])["y"], expected)
        assert_array_equal(weights(net).data, weights(original).data)
        if not outcome.happened:
            break


def test_changed_weights_are_packed_only_after_their_old_form_has_gone(monkeypatch):
    net, packed, compute = Net(NET % LAYERS["inner product"], TEST), [], Preparation._compute

    def watched(*arguments):
        assert not any(value() for value in packed)
        values = compute(*arguments)
        packed.extend(map(weakref.ref, values.values()))
        return values

    monkeypatch.setattr(Preparation, "_compute", watched)
    net.forward()
    once = len(packed)
    for blob in net.params["w"]:
        blob.assign(1)
    net.forward()
    assert len(packed) == 2 * once > 0
