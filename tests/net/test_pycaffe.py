"""The parts of pycaffe's Net that are built on forward and backward, and copies of nets."""

import copy
import pickle

import numpy as np
import pytest

from caffelite import TRAIN, Net
from caffelite.errors import DefinitionError, ShapeError
from tests.net.definitions import FORCED, TWO_LAYERS, given, layer, times, two_layers

X = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.mark.parametrize("batch", [1, 2, 5, 8])
def test_all_items_go_through_whatever_the_batch(batch):
    net = two_layers(FORCED)
    net.blobs["x"].reshape(batch, 2)
    results = net.forward_all(blobs=["h"], x=X)
    np.testing.assert_array_equal(results["h"], X @ [[1, 3], [2, 4]])
    np.testing.assert_array_equal(results["y"], X @ [[4], [6]])
    outputs, diffs = net.forward_backward_all(x=X, y=X[:, :1])
    np.testing.assert_array_equal(outputs["y"], results["y"])
    np.testing.assert_array_equal(diffs["x"], X[:, :1] * [4, 6])


FIT = given("a", 2, 1) + given("b", 2, 1) + layer("loss", "EuclideanLoss", "a b", more="loss_weight: 3")


def test_a_loss_comes_back_for_each_batch():
    net = Net(FIT)
    assert net.forward_all(a=[[2], [2], [4]], b=np.zeros((3, 1)))["loss"].tolist() == [2, 4]
    assert (net._forward(0, 2), net._forward(0, 1)) == (12, 0)


@pytest.mark.parametrize("lengths", [(3, 4), (0, 0)])
def test_lengths_that_do_not_fit_are_explained(lengths):
    with pytest.raises(ShapeError, match="same number of items, at least one"):
        Net(FIT).forward_all(a=np.ones((lengths[0], 1)), b=np.ones((lengths[1], 1)))


def test_input_arrays_go_to_the_memory_data_layer():
    net = Net(
        layer("m", "MemoryData", tops="x l", more="memory_data_param { batch_size: 1 channels: 2 height: 1 width: 1 }")
    )
    net.set_input_arrays(X.reshape(5, 2, 1, 1), np.arange(5))
    assert [net.forward()["x"].ravel().tolist() for _ in X] == X.tolist()
    with pytest.raises(DefinitionError, match="needs a net with a MemoryData layer"):
        two_layers().set_input_arrays(X, X)


def test_hooks_run_around_each_layer():
    net, calls = two_layers(FORCED), []
    net.forward(x=[[1, 1]])
    for hook in "before_forward", "after_forward", "before_backward", "after_backward":
        getattr(net, hook)(lambda number, hook=hook: calls.append(f"{hook} {number}"))
    net.forward(start="a")
    net.backward(end="b")
    assert calls == [
        "before_forward 1", "after_forward 1", "before_forward 2", "after_forward 2",
        "before_backward 2", "after_backward 2",
    ]  # fmt: skip


def test_a_hook_sees_a_value_before_it_is_overwritten_and_can_change_it():
    net, seen = Net(given("x", 1) + times(2, "a", "x", "y") + times(3, "b", "y", "y")), []

    def add_one(number):
        if number == 1:
            seen.append(net.blobs["y"].data.item())
            net.blobs["y"].data[...] += 1

    net.after_forward(add_one)
    assert (net.forward(x=[1])["y"].item(), seen) == (9, [2])


def test_the_underscore_names():
    net = two_layers()
    assert (net._layer_names, net._blob_names, net._blob_loss_weights) == (["x", "a", "b"], ["x", "h", "y"], [0, 0, 0])
    assert (net._inputs, net._outputs, net._bottom_ids(2), net._top_ids(2)) == ([0], [2], [1], [2])
    assert net._blobs[1] is net.blobs["h"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))], ids=["copy", "pickle"])
def test_a_copy_is_alike_and_apart(clone):
    net = Net(TWO_LAYERS + layer("drop", "Dropout", "y", more='include { stage: "s" }'), TRAIN, stages=["s"])
    net.share_with(two_layers())
    net.blobs["x"].reshape(5, 2)
    net.forward(x=X)
    net.note = "kept"
    other = clone(net)
    assert (other.phase, other.blobs["y"].shape, other.note) == (TRAIN, (5, 1), "kept")
    np.testing.assert_array_equal(other.forward(x=X)["drop"], net.forward(x=X)["drop"])
    other.params["b"][0].data[...] = 0
    assert net.params["b"][0].data.tolist() == [[1, 1]]
