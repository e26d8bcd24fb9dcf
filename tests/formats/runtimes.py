"""The runtimes besides ONNX Runtime. Each gives a function that runs a model, or skips the test if it is missing."""

import pytest

from caffelite.testing import WHOLE_NET, assert_close


def opencv():
    cv2 = pytest.importorskip("cv2", minversion="5")

    def run(path, inputs, outputs):
        net = cv2.dnn.readNetFromONNX(str(path))
        for name, array in inputs.items():
            net.setInput(array, name)
        return net.forward(outputs)

    return run


def openvino():
    core = pytest.importorskip("openvino").Core()

    def run(path, inputs, outputs):
        results = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
        return [results[name] for name in outputs]

    return run


RUNTIMES = {"OpenCV 5": opencv, "OpenVINO": openvino}


def assert_agrees(run, net, path, inputs):
    for name, array in inputs.items():
        net.blobs[name].reshape(*array.shape)
    expected = net.forward(**inputs)
    for actual, (name, ours) in zip(run(path, inputs, list(expected)), expected.items(), strict=True):
        assert_close(actual.reshape(ours.shape), ours, WHOLE_NET, name)
