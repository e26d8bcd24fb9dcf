"""Each net is run before and after folding, with random weights."""

import numpy as np
import pytest

from caffelite import TEST, Net
from caffelite.deploy import deploy
from caffelite.testing.comparison import DOT_PRODUCT, assert_close


def layer(name, kind, settings="", bottom="y", top="y"):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: {bottom.split()} top: {top.split()} {settings} }}\n'


def product(kind="Convolution", settings="", name="p", bottom="x", top="y", rest=""):
    block = "inner_product_param {" if kind == "InnerProduct" else "convolution_param { kernel_size: 2"
    return layer(name, kind, f"{block} num_output: 6 {settings} }} {rest}", bottom, top)


CONV, NORM, SCALE = product(), layer("n", "BatchNorm"), layer("s", "Scale", "scale_param { bias_term: true }")
SHARING = 'param { name: "w" } param { name: "b" }'
FOLDED = {
    "convolution": CONV + NORM + SCALE,
    "no bias": product(settings="bias_term: false group: 2") + NORM + layer("s", "Scale"),
    "deconvolution": product("Deconvolution") + NORM + SCALE,
    "grouped deconvolution": product("Deconvolution", "group: 2 stride: 2") + NORM + SCALE,
    "depthwise": product("ConvolutionDepthwise") + NORM,
    "inner product": product("InnerProduct") + NORM + SCALE,
    "transposed": product("InnerProduct", "transpose: true") + NORM + SCALE,
    "not in place": CONV + layer("n", "BatchNorm", top="n") + layer("s", "Scale", "", "n", "s"),
    "bias first": CONV + layer("b", "Bias") + SCALE + NORM,
    "one scale": CONV + layer("s", "Scale", "scale_param { num_axes: 0 }"),
    "across dropout": CONV + layer("d", "Dropout") + NORM,
    "five blobs": CONV + layer("n", "BatchNorm", "batch_norm_param { scale_bias: true eps: 0.1 }"),
    "PSPNet": CONV + layer("n", "BN", "bn_param { frozen: true }"),
    "SegNet": CONV + layer("n", "BN", "bn_param { bn_mode: INFERENCE }"),
    "shared by two": product(rest=SHARING)
    + NORM
    + product(name="q", top="z", rest=SHARING)
    + layer("m", "BatchNorm", "", "z", "z"),
    "shared with one left alone": product(rest=SHARING) + NORM + product(name="q", top="z", rest=SHARING),
    "branches after": CONV + NORM + layer("a", "ReLU", top="a") + layer("b", "TanH", top="b"),
}
LEFT = {
    "a branch": (CONV + layer("n", "BatchNorm", top="n") + layer("r", "ReLU", top="r"), "needed as it is"),
    "a ReLU in place": (CONV + layer("r", "ReLU") + NORM, "comes right before"),
    "two tops": (product(bottom="x x", top="y z") + NORM, "comes right before"),
    "another axis": (product("InnerProduct", "axis: 2") + NORM, "comes right before"),
    "unit weights": (product("InnerProduct", "normalize: true") + NORM, "comes right before"),
    "rows": (CONV + layer("n", "Scale", "scale_param { axis: 2 }"), "another axis"),
    "pixels": (CONV + layer("n", "Scale", "scale_param { num_axes: -1 }"), "another axis"),
    "the batch's": (CONV + layer("n", "BatchNorm", "batch_norm_param { use_global_stats: false }"), "own statistics"),
    "SegNet's batch": (CONV + layer("n", "BN"), "own statistics"),
}


@pytest.fixture
def folded(tmp_path):
    def folded(layers, **options):
        text = f'input: "x" input_shape {{ dim: [2, 4, 7, 7] }}\n{layers}'
        net, random = Net(text, TEST), np.random.default_rng(0)
        for blob in (blob for blobs in net.params.values() for blob in blobs):
            blob.assign(random.uniform(0.5, 2, blob.shape))
        net.save(tmp_path / "net.caffemodel")
        result = deploy(text, tmp_path / "net.caffemodel", fold=True, check=False, **options)
        x = random.standard_normal((2, 4, 7, 7))
        actual, expected = (each.forward(result.outputs, x=x) for each in (Net(result.net), net))
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], DOT_PRODUCT, name)
        return result

    return folded


@pytest.mark.parametrize("case", FOLDED)
def test_folded(case, folded):
    assert {"BatchNorm", "BN", "Scale", "Bias"}.isdisjoint(layer.type for layer in folded(FOLDED[case]).net.layer)


@pytest.mark.parametrize("case", LEFT)
def test_left(case, folded):
    layers, cause = LEFT[case]
    (note,) = folded(layers).notes
    assert note.startswith("Did not fold 'n'")
    assert cause in note


def test_an_output_keeps_its_values(folded):
    result = folded(CONV + layer("n", "BatchNorm", top="n"), outputs=["y", "n"])
    assert result.net.layer[-1].type == "BatchNorm"


def test_a_scale_from_a_second_bottom_stays(folded):
    result = folded(CONV + product(name="q", top="z") + layer("s", "Scale", "scale_param { axis: 0 }", "y z", "s"))
    assert result.net.layer[-1].type == "Scale"
