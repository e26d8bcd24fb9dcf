import numpy as np
import pytest

from caffelite.engine import sigmoid
from caffelite.layers import Elementwise, Layer, base
from caffelite.testing import FORMATS, Format, check_forward

X = np.linspace(-4, 4, 111).reshape(3, 37)


@pytest.fixture(autouse=True)
def users_layers(monkeypatch):
    monkeypatch.setattr(base, "_registry", {name: base._registry[name] for name in base.layer_type_list()})

    class Gated(Elementwise, type="Gated"):
        def formula(self, x):
            return x * sigmoid(x)

    class Third(Layer, type="Third"):
        def reshape(self, bottom, top):
            top[0].reshape_like(bottom[0])

        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data / 3


def gated(layer, x):
    return x / (1 + np.exp(-x))


def test_a_users_formula_runs_in_every_format(check_layer):
    check_layer('type: "Gated"', [X], gated)


def test_a_numpy_layer_stays_in_float(number_format):
    check_forward('type: "Third"', [X], lambda layer, x: x / 3, format=number_format)


def test_fillers_give_the_parameters(number_format):
    definition = 'type: "InnerProduct" inner_product_param { num_output: 5 weight_filler { type: "xavier" } }'
    check_forward(definition, [X], lambda layer, x, w, b: x @ w.T + b, format=number_format)


@pytest.mark.parametrize("number_format", FORMATS, ids=str)
def test_a_reference_that_is_a_few_roundings_off_fails(number_format):
    off = {"f64": 1e-11, "f32": 1e-5, "bf16": 1e-2, "f16": 2e-3, "int8": 3e-2, "int16": 1e-4}[number_format.precision]
    with pytest.raises(AssertionError, match=f"top 0 of <Gated layer ''> in {number_format} differs"):
        check_forward('type: "Gated"', [X], lambda layer, x: gated(layer, x) * (1 + off), format=number_format)


def test_rounding_to_f16_is_numpys():
    x = np.geomspace(1e-9, 6e4, 999)
    assert (Format("f16").rounded(x, (0, 0)) == x.astype(np.float16)).all()
