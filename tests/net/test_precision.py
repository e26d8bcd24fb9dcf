"""Choosing a precision: scales and their file, what is refused, and training in f64."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import caffelite
from caffelite import TEST, Net
from caffelite.cli import main
from caffelite.errors import CaffeError, DataError, DefinitionError, FileError, FormatError, WeightsError
from caffelite.formats import export_onnx
from caffelite.net.calibration import calibrate
from caffelite.net.precision import Scales
from caffelite.net.scales_file import read_scales, write_scales
from caffelite.proto import read_weights

XAVIER = 'weight_filler { type: "xavier" }'
INPUT = 'input: "data" input_shape { dim: [4, 3, 8, 8] }'
BODY = f"""
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
         convolution_param {{ num_output: 8 kernel_size: 3 {XAVIER} }} }}
layer {{ name: "relu" type: "ReLU" bottom: "conv" top: "conv" }}
layer {{ name: "drop" type: "Dropout" bottom: "conv" top: "conv" }}
layer {{ name: "ip" type: "InnerProduct" bottom: "conv" top: "ip" inner_product_param {{ num_output: 3 {XAVIER} }} }}
"""
DEPLOY = INPUT + BODY + 'layer { name: "prob" type: "Softmax" bottom: "ip" top: "prob" }'
TRAINING = f"""
layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.004 }}
         data_param {{ source: "db" batch_size: 4 shuffle: true }} }} {BODY}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }}
layer {{ name: "accuracy" type: "Accuracy" bottom: "ip" bottom: "label" top: "accuracy" }}
"""
X = np.random.default_rng(0).random((4, 3, 8, 8), np.float32)
TRAINED = "-model", "training.prototxt", "-weights", "net.caffemodel"
DEPLOYED = "-model", "deploy.prototxt", "-weights", "net.caffemodel"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deploy.prototxt").write_text(DEPLOY)
    (tmp_path / "training.prototxt").write_text(TRAINING)
    Net(DEPLOY).save("net.caffemodel")
    random = np.random.default_rng(1)
    with caffelite.db.open_db("db", "new", "lmdb") as db, db.new_transaction() as transaction:
        for n, image in enumerate(random.integers(0, 256, (24, 3, 8, 8), np.uint8)):
            transaction.put(f"{n:02}", caffelite.io.array_to_datum(image, n % 3).SerializeToString())
    return tmp_path


@pytest.fixture
def scales():
    return calibrate(DEPLOY, "net.caffemodel", [{"data": X}, {"data": X[:1] * 2}])


def int8(definition=DEPLOY, weights="net.caffemodel", **options):
    return Net(definition, TEST, weights=weights, precision="int8", **options)


def test_calibration_spans_all_batches(scales):
    assert scales.ranges["data"] == (0, 2 * X[0].max())


@pytest.mark.parametrize("batches", [[], [{"data": X * np.nan}], [{"data": X + np.inf}]])
def test_unusable_calibration_data_is_refused(batches):
    with pytest.raises(DataError):
        calibrate(DEPLOY, "net.caffemodel", batches)


def test_the_file_beside_the_weights_is_the_default(scales):
    with pytest.raises(FileError, match=r"net\.scales\.toml.*caffelite quantize"):
        int8()
    write_scales("net.scales.toml", scales)
    expected = int8(scales=scales).forward(data=X)["prob"]
    for net in int8(), copy.deepcopy(int8()):
        np.testing.assert_array_equal(net.forward(data=X)["prob"], expected)


def test_any_name_survives_the_file(scales):
    name = 'a "b"\\ \n\x7f é.😀 = [1]'
    odd = replace(scales, ranges={name: (-1.0, 2.5)}, in_float=(name,), weights={name: "00"}, powers_of_two=True)
    write_scales("odd.toml", odd)
    assert read_scales("odd.toml") == odd


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version = 1"),
        ("in_float = []", "in_floats = []", "Did you mean 'in_float'"),
        ("in_float = []", 'in_float = "ip"', "a list"),
        ('"data" = [0,', '"data" = [nan,', "range of 'data'"),
        ('"data" = [0,', '"data" = [0,5,', "range of 'data'"),
        ('"data" = [0,', '"data" = [0;', "line 11"),
    ],
)
def test_a_mistake_in_the_file_is_named(scales, folder, old, new, message):
    write_scales(path := folder / "edited.toml", scales)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FormatError, match=f"edited.toml: .*{message}"):
        read_scales(path)


def test_scales_that_do_not_belong_are_refused(scales):
    Net(DEPLOY).save("other.caffemodel")
    with pytest.raises(WeightsError, match=r"other weights than layer 'conv'.*caffelite quantize"):
        int8(weights="other.caffemodel", scales=scales)
    before = (net := int8(scales=scales)).params["conv"][0].peek()
    with pytest.raises(WeightsError, match="other weights"):
        net.copy_from("other.caffemodel")
    assert np.array_equal(net.params["conv"][0].data, before)
    with pytest.raises(DefinitionError, match=r"another net's.*caffelite quantize"):
        int8(DEPLOY.replace('"data"', '"image"'), scales=scales)
    with pytest.raises(DefinitionError, match="Did you mean 'conv'"):
        int8(scales=replace(scales, in_float=["conv1"]))


def test_layers_can_be_put_in_float_after_calibration(scales):
    net = int8(scales=replace(scales, in_float=["conv", "relu"]))
    exact = Net(DEPLOY, "net.caffemodel").forward(["conv", "ip"], data=X)
    actual = net.forward(["conv", "ip"], data=X)
    np.testing.assert_array_equal(actual["conv"], exact["conv"])
    assert not np.array_equal(actual["ip"], exact["ip"])


@pytest.mark.parametrize(
    "product",
    [
        'type: "InnerProduct" inner_product_param { num_output: 1 }',
        'type: "InnerProduct" inner_product_param { num_output: 1 transpose: true }',
        'type: "Convolution" convolution_param { num_output: 1 kernel_size: 8 }',
        'type: "Convolution" convolution_param { num_output: 1 kernel_size: 8 axis: 2 }',
    ],
)
def test_integer_products_round_their_weights(product):
    definition = f'{INPUT} layer {{ name: "y" bottom: "data" top: "y" {product} }}'
    net = Net(definition, precision="int8", scales=Scales({"data": (0, 1), "y": (0, 2.55)}))
    weights = net.params["y"][0].data.reshape(-1)
    weights[0], weights[1:] = 1, 0.003  # the others are under half a step
    np.testing.assert_allclose(net.forward(data=np.ones_like(X))["y"], 1, rtol=1e-6)


def test_a_pooling_mask_is_not_rounded():
    definition = """input: "x" input_shape { dim: [1, 1, 40, 40] }
        layer { name: "p" type: "Pooling" bottom: "x" top: "p" top: "mask" pooling_param { kernel_size: 2 } }"""
    x = np.random.default_rng(0).random((1, 1, 40, 40))
    masks = [Net(definition, precision=precision).forward(x=x)["mask"] for precision in ("f32", "bf16")]
    np.testing.assert_array_equal(*masks)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Net(DEPLOY, precision="bf16").backward(),
        lambda: export_onnx(Net(DEPLOY, precision="f16"), "net.onnx"),
        lambda: caffelite.get_solver('net: "training.prototxt"', precision="int8"),
    ],
    ids=["backward", "export", "training"],
)
def test_what_needs_full_floats_is_refused(attempt):
    with pytest.raises(CaffeError, match="f32"):
        attempt()


def test_a_deploy_net_runs_on_the_scales_of_its_training_net(capsys):
    assert main(["quantize", *TRAINED, "-database", "db", "-iterations", "6", "-powers_of_two"]) == 0
    report = capsys.readouterr().out
    assert "conv, relu, drop" in report
    assert "accuracy = " in report
    assert all(0 < float(line.split("%")[0]) < 5 for line in report.splitlines() if "%  " in line)
    assert "Top answers of ip that change in int8: " in report
    ip = int8().forward(["ip"], data=X)["ip"]
    np.testing.assert_array_equal(ip * 2**10 % 1, 0)
    np.testing.assert_allclose(ip, Net(DEPLOY, "net.caffemodel").forward(["ip"], data=X)["ip"], atol=0.06)
    assert main(["test", *TRAINED, "-precision", "int8", "-iterations", "1"]) == 0
    assert main(["extract_features", "net.caffemodel", "training.prototxt", "ip", "f", "1", "-precision=int16"]) == 0


def test_images_calibrate_as_they_predict(capsys):
    np.save("images.npy", X.transpose(0, 2, 3, 1))
    assert main(["predict", "images.npy", *DEPLOYED, "-precision", "int8"]) == 1
    assert "caffelite quantize" in capsys.readouterr().err
    assert main(["quantize", "images.npy", *DEPLOYED, "-raw_scale", "2", "-scales", "s.toml"]) == 0
    assert read_scales("s.toml").ranges["data"][1] == pytest.approx(2 * X.max())
    for precision in "f32", "int8":
        flags = "-raw_scale", "2", "-precision", precision, "-scales", "s.toml"
        assert main(["predict", "images.npy", f"{precision}.npy", *DEPLOYED, *flags]) == 0
    assert 0 < np.abs(np.load("int8.npy") - np.load("f32.npy")).max() < 0.02


@pytest.mark.parametrize(("precision", "shown", "backward"), [("f64", "f64", True), ("f16", "f32", False)])
def test_time_shows_the_type_of_each_product(precision, shown, backward, capsys):
    assert main(["time", "-model", "training.prototxt", "-precision", precision, "-iterations", "1"]) == 0
    tables = capsys.readouterr().out
    assert {shown in line for line in tables.splitlines() if " product " in line} == {True}
    assert ("backward pass" in tables) == backward


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_training_in_f64_resumes_exactly(kind):
    text = f"""net: "training.prototxt" type: "Adam" base_lr: 0.01 lr_policy: "fixed" momentum: 0.9 random_seed: 1
               snapshot_prefix: "s" snapshot_format: {kind} test_iter: 1 test_interval: 2"""
    straight, resumed = (caffelite.get_solver(text, precision="f64") for _ in range(2))
    straight.step(3)
    model = straight.snapshot()
    stored = next(layer for layer in read_weights(model) if layer.name == "ip").blobs[0].data
    assert (stored != stored.astype(np.float32)).any()
    resumed.restore(model.replace("caffemodel", "solverstate"))
    for solver in straight, resumed:
        solver.step(3)
    for ours, theirs in zip(*([*s.history, *s.net.params["conv"]] for s in (straight, resumed)), strict=True):
        assert ours.data.dtype == np.float64
        np.testing.assert_array_equal(ours.data, theirs.data)
    assert Net(DEPLOY, model).params["ip"][0].data.tolist() == stored.astype(np.float32).tolist()


class Cube(caffelite.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data ** 3

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 3 * bottom[0].data ** 2 * top[0].diff


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (f'type: "Python" python_param {{ module: "{__name__}" layer: "Cube" }}', lambda x: x**3),
        ('type: "ArgMax" argmax_param { axis: 1 out_max_val: true }', lambda x: x.max(1, keepdims=True)),
        ('type: "Filter" bottom: "one"', lambda x: x),
        (
            'type: "ROIPooling" bottom: "roi" roi_pooling_param { pooled_h: 1 pooled_w: 1 }',
            lambda x: x.max((2, 3), keepdims=True),
        ),
    ],
    ids=["Python", "ArgMax", "Filter", "ROIPooling"],
)
def test_numpy_layers_keep_the_digits_of_f64(layer, expected):
    net = Net(
        f"""input: ["x", "one", "roi"] input_shape {{ dim: [1, 3, 4, 4] }} input_shape {{ dim: 1 }}
            input_shape {{ dim: [1, 5] }}
            layer {{ name: "t" type: "TanH" bottom: "x" top: "t" }}
            layer {{ name: "y" bottom: "t" top: "y" {layer} }}""",
        precision="f64",
    )
    x = np.random.default_rng(0).standard_normal((1, 3, 4, 4))
    y = net.forward(x=x, one=[1], roi=[[0, 0, 0, 3, 3]])["y"]
    np.testing.assert_allclose(y, expected(np.tanh(x)), rtol=1e-13)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Shortcut", 'bottom: "conv"'),
        ("Reorg", "reorg_param { stride: 2 }"),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
        ("Upsample", "upsample_param { scale: 2 }"),
        ("Interp", "interp_param { zoom_factor: 2 }"),
        ("Normalize", "norm_param { across_spatial: false }"),
    ],
)
def test_the_layers_of_forks_sit_between_narrow_products(kind, fields, precision):
    middle = f'name: "m" type: "{kind}" bottom: "conv" {fields} top: "m" }} layer {{ name: "ip" bottom: "m"'
    definition = INPUT + BODY.replace(
        'name: "ip" type: "InnerProduct" bottom: "conv"', middle + ' type: "InnerProduct"'
    )
    exact = Net(definition)
    weights, expected = exact.to_proto().SerializeToString(), exact.forward(data=X)["ip"]
    net = Net(definition, weights, precision=precision, scales=calibrate(definition, weights, [{"data": X}]))
    actual = net.forward(data=X)["ip"]
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()
    np.testing.assert_array_equal(net.forward(start="ip")["ip"], actual)
