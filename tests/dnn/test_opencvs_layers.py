"""Single layers that OpenCV alone has, or runs in a way of its own, and the files that only it would take."""

import numpy as np
import pytest

from caffelite import dnn, layer_type_list
from caffelite.dnn.activations import FORMULAS, IN_NUMPY
from caffelite.errors import ShapeError
from caffelite.proto import encode_blob
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.testing import EXACT, WHOLE_NET, assert_close
from tests.dnn.test_net import INPUT, X, layer, read, run

normal = np.random.default_rng(0).normal
IMAGE = normal(size=(1, 8, 6, 8))
REGIONS = [[0, 1, 2, 9, 11], [0, 0, 0, 0, 0], [0, 3, 3, 30, 30]]
ANCHORS = [abs(normal(size=(1, 12, 6, 8))), normal(size=(1, 24, 6, 8)) / 2]
KERNELS = normal(size=(2, 8, 1, 1))
WIDE_KERNELS = normal(size=(2, 8, 3, 3))
WINDOW = "kernel_size: 3 stride: 2"
DOMAINS = {"Acos": (-1, 1), "Asin": (-1, 1), "Atanh": (-0.9, 0.9), "Acosh": (1, 5), "Sqrt": (0, 5)}


def assert_as_in_opencv(cv2, kind, fields, inputs, blobs=(), tops="y"):
    names = [f"x{number}" for number in range(len(inputs))]
    text = "".join(f'input: "{name}" ' for name in names) + layer("it", kind, " ".join(names), tops, fields)
    model = NetParameter(layer=[{"name": "it", "blobs": map(encode_blob, blobs)}])
    files = [np.frombuffer(content, np.uint8) for content in (text.encode(), model.SerializeToString())]
    ours, theirs = (module.readNetFromCaffe(*files) for module in (dnn, cv2.dnn))
    for net in ours, theirs:
        for name, values in zip(names, inputs, strict=True):
            net.setInput(np.ascontiguousarray(values, np.float32), name)
    assert (ours.getLayerNames(), ours.getLayerTypes()) == (theirs.getLayerNames(), theirs.getLayerTypes())
    results = (net.forwardAndRetrieve(net.getLayerNames()[-1:])[0][: len(tops.split())] for net in (ours, theirs))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, WHOLE_NET)


@pytest.mark.parametrize("kind", [*FORMULAS, *IN_NUMPY])
def test_a_function_of_one_value(kind, cv2):
    assert_as_in_opencv(
        cv2, kind, "", [np.delete(np.linspace(*DOMAINS.get(kind, (-4, 4)), 33), 16).reshape(1, 2, 4, 4)]
    )


@pytest.mark.parametrize(
    "case",
    [
        ("Proposal", "proposal_param { ratio: [0.5, 1, 2] scale: [1, 4] }", [*ANCHORS, [[96, 128, 1.6]]], [], "y z"),
        ("Proposal", "proposal_param { ratio: [0.5, 1, 2] scale: [1, 4] post_nms_topn: 9 }", [*ANCHORS, [[96, 128]]]),
        ("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", [IMAGE, REGIONS]),
        ("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }", [IMAGE, REGIONS]),
        ("Resample", "resample_param { type: NEAREST width: 13 height: 4 }", [IMAGE]),
        ("Resample", "resample_param { type: LINEAR width: 5 height: 11 antialias: true }", [IMAGE]),
        ("Resample", "resample_param { type: LINEAR }", [IMAGE, np.ones((1, 1, 12, 16))]),
        ("Resize", "my_param { interpolation: nearest zoom_factor: 2 }", [IMAGE]),
        ("Resize", "my_param { interpolation: bilinear width: 13 height: 4 }", [IMAGE]),
        ("Softmax", "my_param { log_softmax: 1 }", [IMAGE]),
        ("ReLU6", "my_param { min_value: 0.5 max_value: 1 }", [IMAGE]),
        ("LRN", "lrn_param { alpha: 0.5 } my_param { bias: 2 }", [IMAGE]),
        ("Shrink", "my_param { bias: 0.25 lambd: 1 }", [IMAGE]),
        ("Axpy", "", [IMAGE[..., :1, :1], IMAGE, IMAGE]),
        ("Reshape", "", [IMAGE, np.ones((16, 24))]),
        ("Slice", "slice_param { slice_point: [1, 3] }", [IMAGE], [], "y z"),
        ("Silence", "", [IMAGE]),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", [IMAGE] * 2, [KERNELS], "y z"),
        ("Convolution", "convolution_param { num_output: 2 kernel_size: 1 pad: [0, 1, 2, 3] }", [IMAGE], [KERNELS]),
        ("Convolution", f"convolution_param {{ num_output: 2 {WINDOW} pad: [0, 0, 1, 1] }}", [IMAGE], [WIDE_KERNELS]),
        ("Pooling", "pooling_param { kernel_size: 2 pad: 2 }", [IMAGE]),
        ("Pooling", f"pooling_param {{ {WINDOW} pad: 3 }}", [IMAGE]),
        ("Pooling", f"pooling_param {{ pool: AVE {WINDOW} pad_h: 3 pad_w: 1 }}", [IMAGE]),
        ("ReLU", "relu_param { negative_slope: 0.5 }", [IMAGE, -IMAGE], [], "y z"),
        ("Sigmoid", "", [IMAGE, -IMAGE]),
        ("HardSigmoid", "my_param { alpha: 0.4 }", [IMAGE, -IMAGE], [], "y z"),
    ],
    ids=lambda case: case[0],
)
def test_a_layer(case, cv2):
    assert_as_in_opencv(cv2, *case)


def test_stages_choose_between_layers_that_could_not_run_together():
    doubled = layer("doubled", "Power", "x", "y", 'power_param { scale: 2 } include { stage: "double" }')
    same = layer("same", "Power", "x", "y", 'exclude { stage: "double" }')
    assert_close(run(read(doubled + same)), X, EXACT)
    loss = layer("loss", "EuclideanLoss", "y label", "z", 'include { stage: "val" }')
    assert_close(run(read(same + loss)), X, EXACT)


def test_weights_are_not_blamed_for_an_input_of_the_wrong_size():
    net = read(layer("fc", "InnerProduct", "x", "y", "inner_product_param { num_output: 2 bias_term: false }"))
    net.getLayer("fc").blobs = [np.ones((2, 3 * 8 * 8))]
    with pytest.raises(ShapeError, match=r"layer 'fc'.*given \(2, 3, 9, 11\) for 'x', where .* \(1, 3, 8, 8\)\.$"):
        run(net)
    assert run(net, x=X[..., :8, :8]).shape == (2, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INPUT + layer("a", "Pooling", "x", "y", "pooling_param { pool: AVG }"), "<buffer>:2: layer 'a': AVG is not"),
        (INPUT + layer("a", "Celu", "x", "y", "my_param { alpha: much }"), "layer 'a': alpha must be a number"),
        (INPUT + layer("a", "Resize", "x", "y"), "interpolation must be nearest or bilinear"),
        (INPUT + layer("a", "PReLU", "x", "y", "blobs { data: 1 } " * 2), "needs 1 blob.* but was given 2"),
        ("base_lr: 0.1", "looks like a solver"),
    ],
)
def test_bad_values_are_not_skipped(text, message):
    with pytest.raises(dnn.error, match=message):
        run(dnn.readNetFromCaffe(text.encode()))


def test_dnns_own_types_are_not_listed():
    assert not [name for name in layer_type_list() if "dnn" in name]
