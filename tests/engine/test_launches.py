"""Steps that are alike share their scheduling, and those that only look alike do not."""

import numpy as np
from numpy.testing import assert_array_equal

from caffelite import Net
from caffelite.engine.cpu.primitives import Product


def chain(slopes):
    """Layers that each multiply by -1 and then rectify with one of these slopes."""
    text = 'layer { name: "x0" type: "Input" top: "x0" input_param { shape { dim: 2 dim: 3 } } }'
    for n, slope in enumerate(slopes, 1):
        text += f"""
            layer {{ name: "ip{n}" type: "InnerProduct" bottom: "x{n - 1}" top: "x{n}"
                     inner_product_param {{ num_output: 3 bias_term: false }} }}
            layer {{ name: "r{n}" type: "ReLU" bottom: "x{n}" top: "x{n}" relu_param {{ negative_slope: {slope} }} }}
        """
    net = Net(text)
    for (weights,) in net.params.values():
        weights.data[...] = -np.eye(3)
    return net


def test_each_kind_of_step_is_scheduled_once_and_runs_on_its_own_buffers(monkeypatch):
    scheduled, launch = [], Product.launch
    monkeypatch.setattr(Product, "launch", lambda *arguments: scheduled.append(None) or launch(*arguments))
    slopes = [2, 4, 2, 2, 4]
    expected = x = np.arange(-3.0, 3).reshape(2, 3)
    for slope in slopes:
        expected = np.where(expected < 0, -expected, -expected * slope)
    assert_array_equal(chain(slopes).forward(x0=x)["x5"], expected)
    assert len(scheduled) == len(set(slopes))
