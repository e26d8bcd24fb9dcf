"""Exports give the net's results in OpenCV 5 and OpenVINO too."""

import numpy as np
import pytest

from caffelite.formats import export_onnx
from tests.formats.runtimes import RUNTIMES, assert_agrees
from tests.formats.test_onnx import CASES, DYNAMIC, SHAPE, UPSAMPLES, build, layer, ssd

NETS = {name: layers for name, (layers, _) in (CASES | DYNAMIC).items()} | UPSAMPLES
NETS["SSD with many of each class"] = ssd("confidence_threshold: 0 nms_param { nms_threshold: 0.9 }")
WITHOUT_THRESHOLD = "SSD", "SSD, all kept", "SSD, in pixels"


@pytest.fixture(params=RUNTIMES)
def run(request):
    return RUNTIMES[request.param]()


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", [name for name in NETS if name not in WITHOUT_THRESHOLD])  # which OpenCV refuses
def test_a_net_agrees(tmp_path, run, name, dynamic):
    net, path = build(*NETS[name]), tmp_path / "net.onnx"
    axes = export_onnx(net, path, dynamic=dynamic, check=False).inputs["x"]
    sizes = {"batch": 3, "height": 12, "width": 15}
    assert_agrees(run, net, path, {"x": noise(*(sizes.get(a, n) for a, n in zip(axes, SHAPE, strict=True)))})


def test_a_wide_pointwise_convolution_with_padding_agrees(tmp_path, run):
    """SqueezeNet 1.0's last layer, at a size where OpenCV 5.1 gets a padded Conv wrong."""
    shape, path = (1, 512, 17, 17), tmp_path / "net.onnx"
    net = build(layer("Convolution", "convolution_param { num_output: 1000 kernel_size: 1 pad: 1 }", "x"), shape=shape)
    export_onnx(net, path, check=False)
    assert_agrees(run, net, path, {"x": noise(*shape)})
