"""Each rule of the GPU back end between two convolutions, where tensors lie channels last, against the CPU's."""

import numpy as np
import pytest

import caffelite
from caffelite.testing.fixtures import TORCH_DEVICES, on_torch
from tests.engine.running import assert_near

SHAPE = 2, 4, 7, 6
FILLED = "weight_filler { type: 'xavier' } bias_filler { type: 'gaussian' }"


def layer(kind, settings="", bottoms="a", tops="b"):
    blobs = [*(f"bottom: '{name}'" for name in bottoms), *(f"top: '{name}'" for name in tops)]
    return f"layer {{ name: '{tops}' type: '{kind}' {' '.join(blobs)} {settings} }}"


def convolution(settings, kind="Convolution", **blobs):
    return layer(kind, f"convolution_param {{ num_output: 4 {settings} {FILLED} }}", **blobs)


def pooling(settings):
    return layer("Pooling", f"pooling_param {{ {settings} }}")


SCALE = "scale_param { bias_term: true filler { type: 'gaussian' } bias_filler { type: 'gaussian' } }"
BETWEEN = {
    "max pooling": pooling("kernel_size: 3 stride: 2"),
    "padded max pooling": pooling("kernel_size: 3 stride: 2 pad: 1"),
    "average pooling": pooling("pool: AVE kernel_size: 3 stride: 2"),
    "padded average pooling": pooling("pool: AVE kernel_size: 3 pad: 1"),
    "overhanging average pooling": pooling("pool: AVE kernel_size: 3 stride: 2 pad_h: 0 pad_w: 1"),
    "average pooling that skips cells": pooling("pool: AVE kernel_size: 2 stride: 3 pad: 1"),
    "much padded pooling": pooling("pool: AVE kernel_size: 3 pad: 2"),
    "global pooling": pooling("global_pooling: true"),
    "stochastic pooling": layer("Sigmoid", tops="c")
    + layer("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }", "c"),
    "LRN across channels": layer("LRN", "lrn_param { local_size: 3 }"),
    "LRN within a channel": layer("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    "BatchNorm": layer("BatchNorm"),
    "BatchNorm and Scale": layer("BatchNorm", tops="c") + layer("Scale", SCALE, "c"),
    "Scale": layer("Scale", SCALE),
    "MVN": layer("MVN"),
    "Softmax": layer("Softmax"),
    "Softmax of rows": layer("Softmax", "softmax_param { axis: 3 }"),
    **{kind: layer(kind) for kind in ("ReLU", "PReLU", "ELU", "TanH", "BNLL", "AbsVal", "Exp", "Dropout")},
    "Power": layer("Power", "power_param { power: 1.5 shift: 20 }"),
    "Eltwise": layer("TanH", tops="c") + layer("Eltwise", "eltwise_param { operation: MAX }", "ac"),
    "Slice and Concat": layer("Slice", tops="cd") + layer("Concat", "concat_param { axis: 2 }", "dc"),
    "Crop": layer("Pooling", "pooling_param { kernel_size: 3 }", tops="c")
    + layer("Crop", "crop_param { offset: 1 }", "ac"),
    "Tile": layer("Tile", "tile_param { axis: 3 tiles: 2 }"),
    "Reshape": layer("Reshape", "reshape_param { shape { dim: [0, 6, 4, 7] } }"),
    "Permute": layer("Permute", "permute_param { order: [0, 3, 1, 2] }"),
    "Im2col": layer("Im2col", "convolution_param { kernel_size: 2 dilation: 2 pad: 1 }"),
    "BatchReindex": layer("DummyData", "dummy_data_param { shape { dim: 3 } data_filler { value: 1 } }", "", "c")
    + layer("BatchReindex", bottoms="ac"),
    "InnerProduct": layer("InnerProduct", f"inner_product_param {{ num_output: 3 axis: 3 {FILLED} }}"),
    "depthwise Convolution": convolution("kernel_size: 3 group: 4 pad: 1"),
    "dilated Convolution": convolution("kernel_size: 2 dilation: 2 stride: 2 bias_term: false"),
    "Deconvolution": convolution("kernel_size: 4 stride: 2 pad: 1 group: 2", "Deconvolution"),
}


def results(between):
    caffelite.set_random_seed(1)
    definition = (
        "force_backward: true "
        + layer("Input", f"input_param {{ shape {{ dim: {list(SHAPE)} }} }}", "", "x")
        + convolution("kernel_size: 1 bias_term: false", bottoms="x", tops="a")
        + between
        + convolution("kernel_size: 1", bottoms="b", tops="y")
    )
    net, random = caffelite.Net(definition, caffelite.TRAIN), np.random.default_rng(0)
    y = net.forward(x=random.standard_normal(SHAPE, np.float32))["y"]
    dx = net.backward(y=random.standard_normal(y.shape, np.float32))["x"]
    return [y, dx, *(blob.diff.copy() for blobs in net.params.values() for blob in blobs)]


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", BETWEEN)
def test_values_and_gradients_are_the_cpus(name, device):
    with on_torch(device):
        ours = results(BETWEEN[name])
    expected = results(BETWEEN[name])
    assert expected[1].any()
    for pair in zip(ours, expected, strict=True):
        assert_near(*pair)
