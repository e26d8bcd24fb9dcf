"""Every layer type in f64, where its values and its gradients are right to many more digits than float32 has."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.ir.dtypes import F64
from caffelite.layers import base
from caffelite.testing import EXACT, WHOLE_NET, Format, assert_close, check_gradients
from tests.layers import test_detection as detection
from tests.layers.harness import Alone, Differentiable, Suite

FILES = sorted((Path(__file__).parents[1] / "layers").glob("test_*.py"))
SUITES = {
    name.removeprefix("Test"): item()
    for file in FILES
    for name, item in vars(importlib.import_module(f"tests.layers.{file.stem}")).items()
    if name.startswith("Test") and issubclass(item, Suite)
}
IMAGE, MAPS = (2, 4, 5, 7), [(2, 8, 5, 7), detection.REGIONS]
DEPTHWISE = 'convolution_param { num_output: 4 group: 4 kernel_size: 3 weight_filler { type: "xavier" } }'
WITHOUT_A_SUITE = {
    "ConvolutionDepthwise": (DEPTHWISE, IMAGE),
    "DepthwiseConvolution": (DEPTHWISE, IMAGE),
    "Dropout": ("phase: TRAIN", IMAGE),
    "Padding": ("padding_param { pad_beg: 2 pad_end: -1 }", IMAGE),
    "Parameter": ("parameter_param { shape { dim: 3 } }", []),
    "ROIPooling": ("roi_pooling_param { pooled_h: 2 pooled_w: 4 spatial_scale: 0.5 }", MAPS),
    "PSROIPooling": ("psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }", MAPS),
}
INEXACT = {"ContrastiveLoss": 1e-3}  # Caffe adds 1e-4 to the distance that its gradient divides by
WITHOUT_A_GRADIENT = {
    "DetectionEvaluate": lambda: Alone(
        'type: "DetectionEvaluate" detection_evaluate_param { num_classes: 2 }',
        [np.array([[0, 1, 0.7, 0, 0, 0.5, 0.5]]), np.array([[0, 1, 0, 0, 0, 0.5, 0.6, 0]])],
    ),
    "DetectionOutput": lambda: detection.TestDetectionOutput().build("nms_param { nms_threshold: 0.4 }"),
    "PriorBox": lambda: Alone('type: "PriorBox" prior_box_param { min_size: 2 }', [(1, 1, 2, 3), IMAGE]),
    "Proposal": lambda: Alone(
        'type: "Proposal" proposal_param { ratio: 1 scale: 2 }', [(1, 2, 3, 4), (1, 4, 3, 4), np.array([[60, 80, 1]])]
    ),
    "Region": lambda: Alone('type: "Region" region_param { classes: 1 anchor: [3, 2] }', [(1, 2, 2, 6), IMAGE]),
    "RegionNMS": lambda: Alone('type: "RegionNMS"', np.random.default_rng(0).random((9, 7))),
    "Yolov3DetectionOutput": lambda: Alone(detection.TestYolov3DetectionOutput.LAYER, [(1, 14, 1, 2), (1, 14, 2, 4)]),
}
WITHOUT_ARITHMETIC = {
    "DenseImageData", "ImageLabelmapData", "ImageSegData",
    "Data", "DummyData", "HDF5Data", "HDF5Output", "ImageData", "Input", "MemoryData", "Python", "Silence",
    "AnnotatedData", "FloData", "FLOWriter", "WindowData", "ContinuationIndicator", "MatWrite",
}  # fmt: skip


def in_f64(run):
    for blob in (*run.bottom, *run.top, *run.layer.blobs):
        blob.promote(F64)
    return run


def test_no_layer_type_is_left_out():
    ours = {name for name in base.layer_type_list() if base._registry[name].__module__.startswith("caffelite.")}
    covered = {suite.type for suite in SUITES.values()}.union(WITHOUT_A_SUITE, WITHOUT_A_GRADIENT, WITHOUT_ARITHMETIC)
    assert ours <= covered


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_the_first_smooth_case_of_a_suite(suite, monkeypatch, request):
    if suite.type == "GELU":
        request.applymarker(pytest.mark.xfail(reason="its normal distribution is good to 1e-7 only", strict=True))
    run = in_f64(suite.build(next((case for case in suite.cases.values() if case.smooth), suite.typical)))
    monkeypatch.setattr(suite, "tolerance", Format("f64").tolerance(suite.tolerance, (0, 0)))
    suite.check_forward(run)
    assert all(blob.data.dtype == np.float64 for blob in run.top)
    if isinstance(suite, Differentiable):
        check_gradients(run.layer, run.bottom, run.top, precision="f64", tolerance=INEXACT.get(suite.type))


@pytest.mark.parametrize("kind", WITHOUT_A_SUITE)
def test_a_layer_without_a_suite(kind):
    settings, bottoms = WITHOUT_A_SUITE[kind]
    run = Alone(f'type: "{kind}" {settings}', bottoms)
    check_gradients(run.layer, run.bottom, run.top, precision="f64")


@pytest.mark.parametrize("build", WITHOUT_A_GRADIENT.values(), ids=WITHOUT_A_GRADIENT)
def test_a_layer_without_a_gradient_agrees_with_f32(build):
    assert_close(in_f64(build()).forward(), build().forward(), WHOLE_NET)


def test_a_copy_of_a_recurrent_net_goes_on_from_the_same_state():
    net = caffelite.Net(
        """layer { name: "in" type: "DummyData" top: "x" top: "cont" dummy_data_param {
             shape { dim: [1, 2, 3] } shape { dim: [1, 2] } data_filler { value: 1 } } }
           layer { name: "it" type: "RNN" bottom: "x" bottom: "cont" top: "h"
             recurrent_param { num_output: 5 weight_filler { type: "xavier" } } }""",
        precision="f64",
    )
    net.forward()
    copy = pickle.loads(pickle.dumps(net))
    assert_close(copy.forward()["h"], net.forward()["h"], EXACT)
