"""Blobs that are the same memory in Caffe, and parameters that a script replaces."""

import numpy as np
import pytest

import caffelite
from caffelite import TEST, Blob, Net

START = """
    force_backward: true input: "x" input_shape { dim: [1, 2, 2] }
    layer { name: "p" type: "Power" bottom: "x" top: "p" power_param { scale: 2 } }
"""
VIEWS = {"Reshape": "reshape_param { shape { dim: [0, -1] } }", "Flatten": "", "Concat": "", "Slice": "", "Split": ""}
X = np.float32([[[1, 2], [3, 4]]])


class Keeper(caffelite.Layer):
    def setup(self, bottom, top):
        self.x, self.dx = bottom[0].data, bottom[0].diff
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 3 * self.x

    def backward(self, top, propagate_down, bottom):
        self.dx[...] = 3 * top[0].diff


def viewed(kind, rest="", fields=""):
    return Net(f'{START} layer {{ name: "v" type: "{kind}" bottom: "p" top: "v" {VIEWS[kind]} {fields} }} {rest}', TEST)


@pytest.mark.parametrize("kind", VIEWS)
def test_a_python_layer_may_keep_the_arrays_of_a_view(kind):
    where = f'python_param {{ module: "{__name__}" layer: "Keeper" }}'
    net = viewed(kind, f'layer {{ name: "y" type: "Python" bottom: "v" top: "y" {where} }}')
    for x in X, -X:
        y = net.forward(x=x)["y"]
        assert y.ravel().tolist() == (6 * x).ravel().tolist()
        assert net.backward(y=y)["x"].tolist() == (36 * x).tolist()


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_shares_its_data_and_but_for_a_split_its_diff(kind):
    net = viewed(kind)
    net.forward(x=X)
    net.blobs["v"].data[...], net.blobs["v"].diff[...] = 5, 1
    assert net.blobs["p"].data.ravel().tolist() == [5] * 4
    assert net.backward(start="p")["x"].ravel().tolist() == [0 if kind == "Split" else 2] * 4


def test_no_gradient_goes_through_a_view_that_is_told_to_stop_it():
    net = viewed("Reshape", fields="propagate_down: false")
    net.forward(x=X)
    net.blobs["v"].diff[...] = 1
    assert not net.blobs["p"].diff.any()


FC = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 2] } } }
    layer { name: "f" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
            inner_product_param { num_output: 1 bias_term: false weight_filler { value: 1 } } }
"""


def weights(value):
    blob = Blob(1, 2)
    blob.assign(value)
    return blob


@pytest.mark.parametrize(
    "replace",
    [
        lambda net, blob: net.params["f"].__setitem__(0, blob),
        lambda net, blob: net.layers[1].blobs.__setitem__(slice(None), [blob]),
        lambda net, blob: (net.params["f"].pop(), net.params["f"].append(blob)),
        lambda net, blob: setattr(net.layers[1], "blobs", [blob]),
    ],
    ids=["item", "slice", "pop and append", "list"],
)
def test_a_parameter_that_is_replaced_after_a_pass_is_used_and_trained(replace):
    solver, new = caffelite.get_solver(f'base_lr: 1 lr_policy: "fixed" net_param {{ {FC} }}'), weights(5)
    net, old = solver.net, solver.net.params["f"][0]
    net.forward(x=[[1, 2]])
    solver.step(1)
    replace(net, new)
    assert net.forward()["y"] == 15
    solver.step(1)
    assert (old.data.tolist(), new.data.tolist()) == ([[0, -1]], [[4, 3]])
    assert net.params["f"][0] is new
