import numpy as np
import pytest

import caffelite
from caffelite import NetSpec, coord_map
from caffelite import layers as L
from caffelite import params as P
from caffelite.errors import DefinitionError
from caffelite.proto import read_net


def test_a_spec_is_written_as_in_pycaffe():
    n = NetSpec()
    n.x, n["l"] = L.Input(ntop=2, shape=[{"dim": (1, 2, 4, 4)}, {"dim": np.array([1])}], include={"phase": 1})
    n.conv = L.Convolution(L.TanH(n.x), kernel_size=np.int64(3), param={"lr_mult": 2})
    n.relu = L.ReLU(n.conv, in_place=True)
    n.pool = L.Pooling(n.relu, pool=P.Pooling.AVE, name="mean")
    n.end = L.Silence(n.l, ntop=0)
    expected = """
        layer { name: "x" type: "Input" top: "x" top: "l" include { phase: TEST }
                input_param { shape { dim: [1, 2, 4, 4] } shape { dim: 1 } } }
        layer { name: "TanH1" type: "TanH" bottom: "x" top: "TanH1" }
        layer { name: "conv" type: "Convolution" bottom: "TanH1" top: "conv" param { lr_mult: 2 }
                convolution_param { kernel_size: 3 } }
        layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
        layer { name: "mean" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE } }
        layer { name: "end" type: "Silence" bottom: "l" }"""
    assert n.to_proto() == read_net(expected).param
    assert not hasattr(n, "missing")


def test_no_layer_type_is_shadowed_in_the_layers_package():
    for kind in caffelite.layer_type_list():
        assert getattr(L, kind)().fn.type_name == kind


def test_depth_is_not_limited_by_recursion():
    top = L.Input()
    for _ in range(2000):
        top = L.ReLU(top)
    assert caffelite.to_proto(top).layer[-1].name == "ReLU2000"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_ouput": 2}, "layer 'InnerProduct1'.*Did you mean 'num_output'"), ({"axis": "a"}, "axis cannot be 'a'")],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(DefinitionError, match=message):
        L.InnerProduct(**settings).to_proto()


def test_a_bottom_must_be_a_top():
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU("x")


def upsampled(x, stride=2, **window):
    pooled = L.Pooling(L.ReLU(L.Convolution(x, **window)), kernel_size=2, stride=2)
    return L.Deconvolution(pooled, convolution_param={"kernel_size": 4, "stride": stride})


@pytest.mark.parametrize(
    ("window", "offset"),
    [
        ({"kernel_size": 3, "pad": 10}, [10]),
        ({"kernel_size": 3, "pad": 10, "dilation": 2}, [9]),
        ({"kernel_size": [3, 5], "pad": 2}, [2, 1]),
        ({"kernel_h": 3, "kernel_w": 5, "pad": 2}, [2, 1]),
    ],
)
def test_crop_finds_the_offset(window, offset):
    x = L.Input()
    cropped = coord_map.crop(upsampled(x, **window), x)
    param = cropped.to_proto().layer[-1].crop_param
    assert (param.axis, param.offset) == (2, offset)
    _, scale, shift = coord_map.coord_map_from_to(cropped, x)
    assert np.all(scale == 1) and np.all(shift == 0)


@pytest.mark.parametrize(
    ("top", "message"),
    [
        (lambda x: upsampled(x, stride=3, kernel_size=1), "scale mismatch"),
        (lambda x: upsampled(x, kernel_size=7), "negative offset"),
        (lambda x: upsampled(x, kernel_size=2), "noninteger offset"),
        (L.InnerProduct, "connected by spatial layers"),
    ],
)
def test_an_impossible_crop_is_explained(top, message):
    x = L.Input()
    with pytest.raises(DefinitionError, match=message):
        coord_map.crop(top(x), x)


def test_a_map_passes_through_layers_that_pycaffe_does_not_know():
    x = L.Input()
    y = L.Mish(L.DepthwiseConvolution(x, convolution_param={"kernel_size": 3}))
    assert coord_map.coord_map_from_to(x, y) == (1, 1, -1)


def test_the_methods_of_the_ssd_fork():
    n = NetSpec()
    n.data = L.Input(shape={"dim": [1, 2]})
    n.relu = L.ReLU(n.data, negative_slope=0.25)
    n.update("relu", {"negative_slope": 0.5})
    assert (n.keys(), n.vals()) == (["data", "relu"], [n.data, n.relu])
    assert n.to_proto().layer[1].relu_param.negative_slope == 0.5


def test_a_top_may_have_the_name_of_such_a_method():
    n = NetSpec()
    n.keys = L.Input(shape={"dim": [1, 2]})
    n.update = L.Sigmoid(n.keys)
    assert n.update.to_proto().layer[1].type == "Sigmoid"
