import numpy as np

import caffelite
from caffelite.net.timing import fill_with_noise

BLOCK = """
layer {{ name: "conv{0}" type: "Convolution" bottom: "x{0}" top: "x{1}"
        convolution_param {{ num_output: 16 kernel_size: 3 pad: 1 }} }}
layer {{ name: "norm{0}" type: "BatchNorm" bottom: "x{1}" top: "x{1}" }}
layer {{ name: "relu{0}" type: "ReLU" bottom: "x{1}" top: "x{1}" }}
"""
INPUTS = """
layer { name: "in" type: "Input" top: "x0" top: "label"
        input_param { shape { dim: [1, 16, 8, 8] } shape { dim: [1, 1, 8, 8] } } }
"""
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "x4" bottom: "label" top: "loss" }'


def test_a_net_without_weights_is_timed_on_values_of_a_usual_size(tmp_path):
    (tmp_path / "net.prototxt").write_text(INPUTS + "".join(BLOCK.format(n, n + 1) for n in range(4)) + LOSS)
    net = caffelite.Net(tmp_path / "net.prototxt", caffelite.TEST)
    net.params["conv0"][0].data[...] = given = np.random.default_rng(0).normal(0, 0.1, (16, 16, 3, 3)).astype("f4")
    fill_with_noise(net)
    net.forward()
    assert 0.2 < np.mean(net.blobs["x4"].data > 0) < 0.8
    assert 0.1 < net.blobs["x4"].data.max() < 10
    assert np.array_equal(net.params["conv0"][0].data, given)
