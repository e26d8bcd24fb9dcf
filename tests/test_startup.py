"""What a program loads, and what building a net leaves as it was."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite import CaffeError, Net

NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 200 } } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 100 } }
"""


def output_of(script):
    return subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()


def test_a_net_loads_only_the_layers_that_it_names():
    modules = set(output_of(f"import sys, caffelite; caffelite.Net({NET!r}).forward(); print(*sys.modules)"))
    assert "caffelite.layers.arithmetic.inner_product" in modules
    assert not modules & {"caffelite.layers.vision.pooling", "caffelite.data", "caffelite.db", "h5py"}


def test_a_users_type_outlasts_the_loading_of_ours():
    script = """
from caffelite.layers import Layer, create_layer, layer_type_list
class Mine(Layer, type="ReLU6"): ...
layer_type_list()
print(type(create_layer('type: "ReLU6"')).__name__)
"""
    assert output_of(script) == ["Mine"]


def test_nets_from_one_file_have_weights_of_their_own(tmp_path):
    path, net = tmp_path / "w.caffemodel", Net(NET)
    net.params["y"][0].data[...] = weights = np.arange(20000).reshape(100, 200) % 7
    net.save(path)
    changed, other = Net(NET, weights=path), Net(NET, weights=path)
    path.write_bytes(b"")
    changed.params["y"][0].data[...] += 1
    assert_array_equal(changed.forward(x=np.ones((1, 200)))["y"][0], weights.sum(1) + 200)
    assert_array_equal(other.forward(x=np.ones((1, 200)))["y"][0], weights.sum(1))


def test_the_collector_is_back_on_after_an_error():
    with pytest.raises(CaffeError, match="Did you mean 'InnerProduct'"):
        Net(NET.replace("InnerProduct", "InerProduct"))
    assert gc.isenabled()


def test_dnn_loads_no_database_and_no_other_format():
    modules = set(output_of("import sys, caffelite.dnn; print(*sys.modules)"))
    assert not modules & {"caffelite.data", "caffelite.db", "caffelite.formats"}
