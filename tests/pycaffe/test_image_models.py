import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from caffelite import Classifier, Detector, io
from caffelite.errors import DataError, ShapeError

# Its output is its input, so the tests see what the net was given.
ECHO = """layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [4, 3, 6, 6] } } }
          layer { name: "y" type: "Flatten" bottom: "x" top: "y" }"""
PIXELS = np.random.default_rng(0).integers(256, size=(3, 8, 10, 3), dtype=np.uint8)
IMAGES = np.float32(PIXELS / 255)


@pytest.fixture
def weights():
    return io.caffe_pb2.NetParameter(layer=[{"name": "y"}]).SerializeToString()


def flat(images):
    return np.transpose(images, (0, 3, 1, 2)).reshape(len(images), -1)


def test_a_classifier_takes_the_center_or_the_mean_of_ten_crops(weights):
    net = Classifier(ECHO, weights, (8, 10), mean=[1, 2, 3], raw_scale=255, channel_swap=(2, 1, 0))
    prepared = PIXELS[..., ::-1] - np.float32([1, 2, 3])
    assert_allclose(net.predict(IMAGES, oversample=False), flat(prepared[:, 1:7, 2:8]), atol=1e-4)
    assert_allclose(net.predict(IMAGES), [flat(io.oversample([x], (6, 6))).mean(0) for x in prepared], atol=1e-4)


def test_a_gray_image_for_a_color_net_is_explained(weights):
    with pytest.raises(ShapeError, match=r"3 channel\(s\), but the image has 1"):
        Classifier(ECHO, weights).predict(IMAGES[..., :1])


def test_a_detector_runs_on_each_window(weights, tmp_path):
    Image.fromarray(PIXELS[0]).save(path := tmp_path / "a.png")
    windows = [(0, 0, 6, 6), (2, 4, 8, 10)]
    found = Detector(ECHO, weights).detect_windows(iter([(path, windows)]))
    assert [(one["filename"], one["window"]) for one in found] == [(path, window) for window in windows]
    assert_allclose([one["prediction"] for one in found], flat([IMAGES[0, :6, :6], IMAGES[0, 2:, 4:]]))


def test_context_beyond_the_image_is_the_mean(weights):
    net = Detector(ECHO, weights, mean=[10, 20, 30], raw_scale=100, channel_swap=(2, 1, 0), context_pad=1)
    expected = np.tile([0.3, 0.2, 0.1], (6, 6, 1))
    expected[1:, 1:] = 1
    assert_allclose(net.crop(np.ones((20, 20, 3)), (0, 0, 7, 7)), expected, atol=1e-6)
    with pytest.raises(DataError, match="holds no pixel"):
        net.crop(np.ones((20, 20, 3)), (40, 40, 47, 47))
