"""Calibrating well: the methods, equalisation, the layers to keep in float, and the report on a net's answers."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from caffelite import Net
from caffelite.cli import main
from caffelite.net.calibration import calibrate
from caffelite.net.precision import INTEGERS, Scales
from caffelite.net.scales_file import read_scales, write_scales
from caffelite.tools.equalization import equalize
from caffelite.tools.quantize import measure_cost
from caffelite.tools.sensitivity import rank_layers


def convolution(name, bottom, outputs=8, group=1, more=""):
    return f"""layer {{ name: "{name}" type: "Convolution" bottom: "{bottom}" top: "{name}" {more}
        convolution_param {{ num_output: {outputs} group: {group} kernel_size: 3 pad: 1 }} }}"""


def in_place(kind, blob, more=""):
    return f'layer {{ name: "{blob}_{kind}" type: "{kind}" bottom: "{blob}" top: "{blob}" {more} }}'


INPUT = 'input: "data" input_shape { dim: [1, 3, 8, 8] }'
NET = f"""{INPUT} {convolution("a", "data")} {in_place("ReLU", "a", "relu_param { negative_slope: 0.1 }")}
    {convolution("b", "a", 16, group=8)} {in_place("Scale", "b", "scale_param { bias_term: true }")}
    {in_place("ReLU", "b")} {convolution("c", "b", group=2)} {in_place("ReLU", "c")}
    layer {{ name: "ip" type: "InnerProduct" bottom: "c" top: "ip" inner_product_param {{ num_output: 5 }} }}"""
X = np.random.default_rng(0).laplace(size=(64, 3, 8, 8)).astype(np.float32)
DATA = [{"data": X}]
FILES = "-model", "net.prototxt", "-weights", "net.caffemodel"


def filled(definition):
    net, random = Net(definition), np.random.default_rng(1)
    for blob in (blob for blobs in net.params.values() for blob in blobs):
        blob.data[...] = random.normal(size=blob.shape) / np.sqrt(blob.count / blob.shape[0])
    return net


def weights_of(net):
    return net.to_proto().SerializeToString()


def error_of(net, scales, precision="int8"):
    return measure_cost(net, Net(NET, weights_of(net), precision=precision, scales=scales), DATA).blobs[-1].error


@pytest.fixture
def lopsided():
    """One channel of blob a is a hundred times as large as the rest, and matters no more than they do."""
    net = filled(NET)
    for blob in net.params["a"]:
        blob.data[0] *= 100
    net.params["b"][0].data[:2] /= 100
    return net


@pytest.fixture
def files(lopsided, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    lopsided.save("net.caffemodel")
    np.save("images.npy", X.transpose(0, 2, 3, 1))
    return "images.npy", *FILES, "-raw_scale", "1"


@pytest.mark.parametrize("options", [{}, {"method": "percentile", "percentile": 99.9}], ids=["default", "percentile"])
def test_a_range_is_narrowed_for_int8_only_and_never_at_the_head(options, tmp_path):
    weights, data = weights_of(filled(NET)), [{"data": X}] * 40 + [{"data": X[:1] * 3}]
    widest, scales = calibrate(NET, weights, data, method="extremes"), calibrate(NET, weights, data, **options)
    assert scales.ranges["b"][1] < 0.9 * widest.ranges["b"][1]
    assert scales.ranges["ip"] == widest.ranges["ip"]
    write_scales(tmp_path / "s.toml", scales)
    for name in widest.ranges:
        _, step = read_scales(tmp_path / "s.toml").format(name, INTEGERS["int16"])
        assert step == pytest.approx(widest.format(name, INTEGERS["int16"])[1])


@pytest.mark.parametrize(
    ("bounds", "zero_point", "step"),
    [((0, 255), 0, 1), ((-20, 223), 32, 1), ((-64, 223), 128, 223 / 127), ((-40, 223), 32, 1.25), ((-127, 0), 128, 1)],
)
def test_a_blob_gets_the_zero_point_with_the_finest_step(bounds, zero_point, step):
    dtype, actual = Scales({"x": bounds}, asymmetric=True).format("x", INTEGERS["int8"])
    assert (dtype.bias, actual) == (zero_point, step)


def test_error_diffusion_keeps_the_taps_that_are_under_half_a_step():
    scales = Scales({"data": (0, 1), "a": (0, 2.55)})
    for diffuses, expected in (False, 1), (True, 1 + 3 / 127):
        net = Net(INPUT + convolution("a", "data"), precision="int8", scales=replace(scales, error_diffusion=diffuses))
        net.params["a"][0].data[:, 0] = np.reshape([1, *[3 / 8 / 127] * 8], (3, 3))
        assert net.forward(data=np.ones_like(X[:1]))["a"][0, 0, 4, 4] == pytest.approx(expected, abs=0.005)


def test_equalization_keeps_the_function_and_lessens_the_error(lopsided):
    before = error_of(lopsided, calibrate(NET, weights_of(lopsided), DATA))
    expected = lopsided.forward(data=X)["ip"].copy()
    assert equalize(lopsided, DATA) == ["a", "b"]
    np.testing.assert_allclose(lopsided.forward(data=X)["ip"], expected, atol=1e-4 * np.abs(expected).max())
    assert error_of(lopsided, calibrate(NET, weights_of(lopsided), DATA)) < before / 3


SHARED = 'param { name: "w" }'


@pytest.mark.parametrize(
    "rest",
    [
        in_place("ReLU6", "a") + convolution("b", "a"),
        in_place("BatchNorm", "a") + convolution("b", "a"),
        in_place("Scale", "a", "scale_param { axis: 2 }") + convolution("b", "a"),
        convolution("b", "a") + convolution("c", "a"),
        convolution("b", "a", more=SHARED) + convolution("c", "b", more=SHARED),
        convolution("b", "a").replace('"Convolution"', '"Deconvolution"'),
    ],
    ids=["ReLU6", "BatchNorm", "Scale by row", "two readers", "shared weights", "Deconvolution"],
)
def test_equalization_leaves_what_it_would_change(rest):
    net = filled(INPUT + convolution("a", "data") + rest)
    before = weights_of(net)
    assert equalize(net, DATA) == []
    assert weights_of(net) == before


def test_the_costliest_layers_are_found(lopsided):
    scales = calibrate(NET, weights_of(lopsided), DATA)
    first, *others = rank_layers(lopsided, scales, DATA)
    assert (first.product, first.layers) == ("b", ["a_ReLU", "b"])
    assert {other.product for other in others} == {"a", "c", "ip"}
    assert error_of(lopsided, replace(scales, in_float=first.layers)) < error_of(lopsided, scales) / 3


@pytest.mark.parametrize(
    "layer",
    [
        convolution("y", "data", 6, group=3).replace('"Convolution"', '"Deconvolution"'),
        'layer { name: "y" type: "InnerProduct" bottom: "data" top: "y" inner_product_param { num_output: 5 } }',
        'layer { name: "y" type: "InnerProduct" bottom: "data" top: "y"'
        " inner_product_param { num_output: 5 transpose: true } }",
    ],
    ids=["Deconvolution", "InnerProduct", "transposed"],
)
def test_a_trial_rounds_as_the_integer_net_does(layer):
    loss = 'layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "y" top: "loss" }'  # which spares y
    net = filled(INPUT + layer + loss)
    scales = calibrate(INPUT + layer, weights_of(net), DATA, error_diffusion=False)
    quantized = Net(INPUT + layer + loss, weights_of(net), precision="int8", scales=scales)
    (trial,) = rank_layers(net, scales, DATA)
    assert trial.error == pytest.approx(measure_cost(net, quantized, DATA).blobs[0].error, rel=1e-3)


def test_the_report_counts_the_answers_that_predict_changes(files, capsys):
    assert main(["quantize", *files]) == 0
    changed = re.search(r"Top answers of ip that change in int8: (\d+) of 64", capsys.readouterr().out)
    for precision in "f32", "int8":
        assert main(["predict", files[0], f"{precision}.npy", *files[1:], "-precision", precision]) == 0
    assert int(changed[1]) == np.count_nonzero(np.load("f32.npy").argmax(1) != np.load("int8.npy").argmax(1)) > 0


def test_the_command_equalizes_and_finds_layers(files, capsys):
    np.save("others.npy", np.load("images.npy")[:5] / 2)
    assert main(["quantize", *files, "-equalize", "even.caffemodel", "-report_on", "others.npy"]) == 0
    assert " of 5 (" in capsys.readouterr().out
    assert Net(NET, "even.caffemodel", precision="int8").scales.origin == "even.scales.toml"
    assert main(["quantize", *files, "-find_float", "1", "-in_float", "ip", "-percentile", "99.99"]) == 0
    assert "a_ReLU, b: kept in float" in capsys.readouterr().out
    assert read_scales("net.scales.toml").in_float == ("ip", "a_ReLU", "b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-percentile 0.999", "above 50"),
        ("-percentile nan", "above 50"),
        ("-percentile 99 -method extremes", "does not go with"),
        ("-equalize net.caffemodel", "overwrite the model"),
        ("-equalize x -scales x", "two files"),
        ("-equalize even.caffemodel -scales images.npy/s.toml", "s.toml"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(files, flags, message, capsys):
    before = set(Path().iterdir())
    assert main(["quantize", *files, *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_boxes_are_kept_lost_and_new():
    definition = """input: ["loc", "conf", "priors"]
        input_shape { dim: [1, 12] } input_shape { dim: [1, 6] } input_shape { dim: [1, 2, 12] }
        layer { name: "s" type: "Scale" bottom: "conf" top: "s" }
        layer { name: "d" type: "DetectionOutput" bottom: ["loc", "s", "priors"] top: "d"
                detection_output_param { num_classes: 2 confidence_threshold: 0.01 } }"""
    corners = np.repeat([[0, 0.2], [0.3, 0.5], [0.6, 0.9]], 2)
    batch = {"loc": np.zeros((1, 12)), "conf": [[0, 1] * 3], "priors": [[corners, np.ones(12)]]}
    exact, other = Net(definition), Net(definition)
    exact.params["s"][0].data[1::2], other.params["s"][0].data[1::2] = (0.9, 0.6, 0.4), (0.8, 0.4, 0.7)
    boxes = measure_cost(exact, other, [batch]).boxes
    assert boxes.kept == 1
    assert [round(found.score, 2) for _, found in boxes.lost + boxes.new] == [0.6, 0.7]


def test_yolo_fastest_keeps_its_seven_boxes(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    yolo = corpus / "dog-qiuqiu+Yolo-Fastest"
    cfg = yolo / "ModelZoo/yolo-fastest-1.1_coco/yolo-fastest-1.1.cfg"
    assert main(["import", str(cfg), str(cfg.with_suffix(".weights")), "net.prototxt", "net.caffemodel"]) == 0
    others = [
        str(folder) for pattern in ("BVLC+caffe/examples/images", "Linzaer*/imgs") for folder in corpus.glob(pattern)
    ]
    report = "-report_on", str(yolo / "data/dog.jpg"), "-threshold", "0.25"
    assert main(["quantize", *others, *FILES, *report, "-equalize", "even.caffemodel"]) == 0
    assert "7 of 7 kept" in capsys.readouterr().out
