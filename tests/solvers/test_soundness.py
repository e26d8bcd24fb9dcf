"""The warnings of a net that cannot learn. Training itself is the reference for which weights are stuck."""

import re
import warnings

import pytest

import caffelite
from caffelite.errors import CaffeWarning

DATA = """layer { name: "data" type: "DummyData" top: "0" top: "target"
    dummy_data_param { shape { dim: [8, 3] } data_filler { type: "gaussian" mean: 1 } } }"""
PRODUCT = 'type: "InnerProduct" inner_product_param {{ num_output: 3 {} }}'
LAYERS = {
    "zero": PRODUCT.format(""),
    "random": PRODUCT.format('weight_filler { type: "gaussian" }'),
    "biased": PRODUCT.format("bias_filler { value: 0.1 }"),
    "frozen": PRODUCT.format("") + " param { lr_mult: 0 }",
    "relu": 'type: "ReLU"',
    "leaky": 'type: "ReLU" relu_param { negative_slope: 0.1 }',
    "tanh": 'type: "TanH"',
    "sigmoid": 'type: "Sigmoid"',
    "bn": 'type: "BatchNorm"',
    "scale": 'type: "Scale" scale_param { bias_term: true }',
    "gate": 'type: "Scale" scale_param { filler { value: 0 } }',
    "shut": 'type: "BatchNorm" batch_norm_param { scale_filler { value: 0 } }',
    "shortcut": 'type: "Eltwise" bottom: "0"',
}


def solver_for(chain, ending='layer { name: "loss" type: "EuclideanLoss" bottom: "@" bottom: "target" top: "loss" }'):
    kinds = chain.split()
    net = [f'layer {{ name: "{k}{n}" bottom: "{n}" top: "{n + 1}" {LAYERS[k]} }}' for n, k in enumerate(kinds)]
    text = " ".join([DATA, *net, ending.replace("@", str(len(kinds)))])
    return caffelite.get_solver(f'base_lr: 0.01 lr_policy: "fixed" solver_mode: CPU net_param {{ {text} }}')


@pytest.mark.parametrize(
    ("chain", "stuck"),
    [
        ("zero", ""),
        ("random relu zero", ""),
        ("zero tanh random", ""),
        ("zero leaky random", ""),
        ("zero sigmoid zero sigmoid zero", ""),
        ("biased relu zero", ""),
        ("random bn gate shortcut relu zero", ""),
        ("zero shortcut relu zero", ""),
        ("zero relu random", "zero0"),
        ("zero tanh zero", "zero0 zero2"),
        ("random relu zero relu zero", "zero2 zero4"),
        ("zero bn scale relu random", "zero0"),
        ("random shut relu random", "shut1"),
        ("zero gate shortcut", "zero0 gate1"),
        ("random frozen", "frozen1"),
    ],
)
def test_the_weights_that_are_named_are_those_that_stay_zero(chain, stuck):
    solver = solver_for(chain)
    with warnings.catch_warnings(record=True, action="always", category=CaffeWarning) as said:
        solver.step(2)
        solver.step(3)
    assert [re.findall(r"'(\w+)'", str(warning.message)) for warning in said] == [stuck.split()] * bool(stuck)
    weights = {name: blobs[3 if "shut" in name else 0] for name, blobs in solver.net.params.items() if "bn" not in name}
    assert [name for name, blob in weights.items() if not blob.data.any()] == stuck.split()


def test_weights_may_be_set_after_the_solver_is_made():
    solver = solver_for("zero relu zero")
    solver.net.params["zero0"][0].data[...] = 1
    solver.step(1)
    assert solver.net.params["zero2"][0].data.any()


def test_a_net_without_a_loss():
    solver = solver_for("random", ending="")
    solver.step(0)
    with pytest.warns(CaffeWarning, match="has no loss"):
        solver.step(1)


def test_a_gradient_that_is_given_by_hand_stands_in_for_a_loss():
    solver = solver_for("zero", ending="force_backward: true")
    solver.net.blobs["1"].diff[...] = 1
    solver.step(1)
    assert solver.net.params["zero0"][0].data.all()
