"""From training nets to deploy nets: inputs, heads, cuts and files."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Net
from caffelite.cli import main
from caffelite.data.transformer import read_mean
from caffelite.deploy import CheckError, deploy, trimming
from caffelite.errors import CaffeWarning, DefinitionError
from caffelite.proto import read_net
from caffelite.testing.comparison import WHOLE_NET, assert_close

DATA = Path(__file__).parents[2] / "data"
PRODUCT = 'inner_product_param { num_output: 3 weight_filler { type: "gaussian" std: 0.1 } }'
MEMORY = """layer { name: "d" type: "MemoryData" top: "data" top: "label"
                    memory_data_param { batch_size: 8 channels: 2 height: 4 width: 4 } }"""


def layer(name, kind, bottoms, top=None, settings=""):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: {bottoms.split()} top: "{top or name}" {settings} }}\n'


FC = MEMORY + layer("fc", "InnerProduct", "data", settings=PRODUCT)
CLASSIFIER = (
    layer(
        "conv",
        "Convolution",
        "data",
        None,
        'convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "msra" } }',
    )
    + layer("scale", "Scale", "conv", "conv", 'scale_param { filler { type: "gaussian" } }')
    + layer("relu", "ReLU", "conv", "conv")
    + layer("drop", "Dropout", "conv", "conv")
    + layer("fc", "InnerProduct", "conv", settings=PRODUCT)
    + layer("loss", "SoftmaxWithLoss", "fc label")
    + layer("accuracy", "Accuracy", "fc label", settings="include { phase: TEST }")
)


def types(result):
    return [layer.type for layer in result.net.layer]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained():
    """Gives a classifier's files, for a transform. Its database has images of 10 x 12."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 10, 12, 3), dtype=np.uint8)):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{number % 2}/{number}.png")
    assert main(["convert_imageset", "photos", "db"]) == main(["compute_image_mean", "db", "mean.binaryproto"]) == 0

    def trained(transform):
        Path("train.prototxt").write_text(f"""
            layer {{ name: "d" type: "Data" top: "data" top: "label" include {{ phase: TEST }}
                     data_param {{ source: "db" backend: LMDB batch_size: 4 }} transform_param {{ {transform} }} }}
            {CLASSIFIER}""")
        Net("train.prototxt", TEST).save("train.caffemodel")
        return "train.prototxt", "train.caffemodel"

    return trained


def run(line):
    return main(["deploy", "-model", "train.prototxt", "-weights", "train.caffemodel", *line.split()])


def test_it_predicts_what_the_training_net_does(trained):
    model, weights = trained("crop_size: 8 mean_value: 100 scale: 0.01 mirror: true")
    result, original = deploy(model, weights, fold=True), Net(model, weights, TEST)
    assert types(result) == ["Input", "Convolution", "ReLU", "InnerProduct", "Softmax"]
    assert (result.inputs, result.outputs) == ({"data": (1, 3, 8, 8)}, {"prob": (1, 3)})
    original.forward()
    odds = np.exp(original.blobs["fc"].data)
    prob = Net(result.net).forward_all(data=original.blobs["data"].data)["prob"]
    assert_close(prob, odds / odds.sum(axis=1, keepdims=True), WHOLE_NET)


def test_the_input_records_the_preprocessing(trained):
    first = deploy(*trained("crop_size: 8 mean_value: 100 scale: 0.5 mirror: true")).net.layer[0]
    assert str(first.transform_param).split() == ["scale:", "0.5", "crop_size:", "8", "mean_value:", "100"]
    assert (first.image_data_param.new_height, first.image_data_param.new_width) == (10, 12)


def test_the_mean_image_goes_along(trained):
    trained('crop_size: 8 mean_file: "mean.binaryproto"')
    mean = read_mean("mean.binaryproto")
    for name in "first", "second":
        Path(name).mkdir()
    assert run("first/net.prototxt") == 0
    Path("mean.binaryproto").unlink()
    deploy("first/net.prototxt", "first/net.caffemodel").save("second/other.prototxt")
    assert read_net("second/other.prototxt").param.layer[0].transform_param.mean_file == "other_mean.binaryproto"
    assert np.array_equal(read_mean("second/other_mean.binaryproto"), mean)


def test_bvlc_caffe_runs_it(trained, bvlc):
    trained('crop_size: 8 mean_file: "mean.binaryproto" scale: 0.01')
    assert run("-fold net.prototxt") == 0
    np.save("x.npy", x := np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32))
    program = """import caffe, numpy as np
np.save("y.npy", caffe.Net("net.prototxt", "net.caffemodel", caffe.TEST).forward(data=np.load("x.npy"))["prob"])"""
    subprocess.run([bvlc / "python", "-E", "-c", program], check=True, capture_output=True)
    assert_close(np.load("y.npy"), Net("net.prototxt", "net.caffemodel", TEST).forward(data=x)["prob"], WHOLE_NET)


@pytest.mark.parametrize(
    ("transform", "options", "shape"),
    [
        ('mean_file: "mean.binaryproto"', {}, (1, 3, 10, 12)),
        ("crop_size: 8", {"images_dim": (10, 12)}, (1, 3, 8, 8)),  # the weights tell the channels
        ("resize_param { height: 6 width: 7 }", {}, (1, 3, 6, 7)),
        ("", {"input_size": (10, 12)}, (1, 3, 10, 12)),
        ("", {"shapes": (5, 3, 10, 12)}, (5, 3, 10, 12)),
    ],
)
def test_sizes_without_the_data(trained, transform, options, shape):
    files = trained(transform)
    Path("db").rename("gone")
    assert deploy(*files, **options).inputs == {"data": shape}


def test_sizes_that_cannot_be_known(trained):
    whole = trained("")
    Path("db").rename("gone")
    with pytest.raises(DefinitionError, match=r"train.prototxt:2: layer 'd'.*-shape data=.*db.* does not exist"):
        deploy(*whole)
    Path("gone").rename("db")
    cropped = trained("crop_size: 8")
    Path("db").rename("gone")
    with pytest.warns(CaffeWarning, match="-images_dim"):
        deploy(*cropped)


def test_another_size_takes_the_means_of_the_channels(trained):
    files = trained('crop_size: 8 mean_file: "mean.binaryproto"')
    with pytest.warns(CaffeWarning, match="each channel's mean"):
        result = deploy(*files, input_size=(20, 30), outputs=["conv"])
    transform = result.net.layer[0].transform_param
    assert (result.outputs, result.means, transform.crop_size) == ({"conv": (1, 4, 18, 28)}, {}, 0)
    assert transform.mean_value == pytest.approx(read_mean("mean.binaryproto").mean(axis=(1, 2)))


def test_cuts_join_up(trained):
    files, x = trained("scale: 0.01"), np.random.default_rng(0).random((1, 3, 10, 12), np.float32)
    trunk, head = deploy(*files, outputs=["conv"]), deploy(*files, shapes={"conv": (1, 4, 8, 10)})
    assert types(head) == ["Input", "InnerProduct", "Softmax"]
    joined = Net(head.net).forward(**Net(trunk.net).forward(data=x))
    assert_close(joined["prob"], Net(deploy(*files).net).forward(data=x)["prob"], WHOLE_NET)


@pytest.mark.parametrize(
    ("tail", "ends"),
    [
        (layer("loss", "SigmoidCrossEntropyLoss", "fc label"), ["Sigmoid"]),
        (layer("loss", "SigmoidCrossEntropyLoss", "fc label", settings="include { phase: TRAIN }"), ["Sigmoid"]),
        (layer("loss", "EuclideanLoss", "fc label"), []),
        (layer("loss", "EuclideanLoss", "label fc"), []),
        (layer("loss", "HingeLoss", "fc label") + layer("right", "Accuracy", "fc label"), []),
        (layer("right", "Accuracy", "fc label"), ["Softmax"]),
        (layer("p", "Softmax", "fc") + layer("loss", "SoftmaxWithLoss", "fc label"), ["Softmax"]),
        (layer("p", "Softmax", "fc") + layer("loss", "MultinomialLogisticLoss", "p label"), ["Softmax"]),
        (layer("m", "LabelSpecificAdd", "fc label") + layer("loss", "SoftmaxWithLoss", "m label"), ["Softmax"]),
        (layer("m", "MarginInnerProduct", "fc label") + layer("loss", "SoftmaxWithLoss", "m label"), []),
        (layer("loss", "SoftmaxWithLoss", "fc label") + layer("centre", "CenterLoss", "data label"), ["Softmax"]),
        (
            layer("hot", "Power", "label") + layer("loss", "HingeLoss", "fc hot") + layer("a", "Accuracy", "fc label"),
            [],
        ),
        (layer("loss", "EuclideanLoss", "fc data") + layer("total", "Power", "loss"), []),
        (layer("shown", "Power", "label") + layer("loss", "SoftmaxWithLoss", "fc label"), ["Softmax"]),
    ],
)
def test_heads(tail, ends):
    assert types(deploy(FC + tail)) == ["Input", "InnerProduct", *ends]


def test_an_auxiliary_head_goes_but_another_task_stays():
    net = FC + layer("loss", "SoftmaxWithLoss", "fc label")
    net += layer("side", "InnerProduct", "data", settings=PRODUCT)
    result = deploy(net + layer("aux", "SoftmaxWithLoss", "side label", settings="loss_weight: 0.3"))
    assert (list(result.outputs), result.notes) == (["prob"], ["Left out the auxiliary head 'side' of 'aux'"])
    net += layer("boxes", "Power", "label") + layer("other", "EuclideanLoss", "side boxes", settings="loss_weight: 0.3")
    assert list(deploy(net).outputs) == ["prob", "side"]


def test_an_ssd_gets_the_detections_of_its_test_net():
    ssd = read_net(DATA / "ssd_train_test.prototxt").param
    test = deploy(ssd, shapes=(1, 3, 96, 96))
    for number in reversed(range(len(ssd.layer))):
        if any(rule.phase == TEST for rule in ssd.layer[number].include):
            del ssd.layer[number]
    train = deploy(ssd, shapes=(1, 3, 96, 96))
    assert types(train) == types(test)
    assert train.net.layer[0] == test.net.layer[0]
    ours, theirs = (result.net.layer[-1].detection_output_param for result in (train, test))
    assert (ours.num_classes, ours.code_type) == (theirs.num_classes, theirs.code_type)


@pytest.mark.parametrize(
    ("tail", "kept", "factor"),
    [
        (layer("drop", "Dropout", "fc") + layer("y", "ReLU", "drop", "drop") + layer("z", "Power", "fc"), [], 1),
        (layer("drop", "Dropout", "fc"), ["Power"], 1),
        (
            layer("drop", "Dropout", "fc", None, "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
            ["Power"],
            0.75,
        ),
    ],
)
def test_dropout(tail, kept, factor):
    Net(FC, TEST).save("fc.caffemodel")
    result = deploy(FC + tail, "fc.caffemodel")
    assert [layer.type for layer in result.net.layer if layer.name == "drop"] == kept
    blobs = Net(result.net).forward(["fc"], data=np.ones((1, 2, 4, 4)))
    assert np.allclose(blobs["drop"], blobs["fc"] * factor if kept else np.maximum(blobs["fc"], 0))


@pytest.mark.parametrize(("rule", "stored"), [("", True), ("include { phase: TEST }", False)])
def test_a_net_for_training_alone_gets_its_stored_statistics(rule, stored):
    net = FC.replace('top: "label"', f'top: "label" {rule}')
    net += layer("bn", "BatchNorm", "fc", "fc", "batch_norm_param { use_global_stats: false }")
    result = deploy(net + layer("loss", "SoftmaxWithLoss", "fc label"))
    assert result.net.layer[2].batch_norm_param.use_global_stats == stored


def test_the_check_finds_a_wrong_net(trained, monkeypatch):
    files = trained("")
    monkeypatch.setattr(trimming, "remove_dropout", lambda graph: graph.bypass([graph.nodes[3]]))
    with pytest.raises(CheckError, match="'fc' differs"):
        deploy(*files)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("train.prototxt other.caffemodel", "train.prototxt is already in use"),
        ("train.txt", "train.caffemodel is already in use"),
        ("net.prototxt net.prototxt", "net.prototxt is already in use"),
        ("photos", "Is a directory"),
        ("nowhere/net.prototxt net.caffemodel", "Could not write"),
        ("-outputs cnov net.prototxt", "Did you mean"),
        ("-outputs relu net.prototxt", "The layer of that name writes 'conv'"),
        ("-outputs loss net.prototxt", "'loss' compares predictions with labels"),
        ("-input_size 50,50 net.prototxt", "layer 'fc' is stored as"),
        ("-shape 1,3,10,12 -shape conv=1,4,8,10 net.prototxt", "must name another input"),
        ("-shape 1,3,99999999999999999999,9 net.prototxt", "too large"),
        ("-shape label=1 net.prototxt", "which the outputs do not need"),
    ],
)
def test_an_error_leaves_nothing(trained, capsys, line, complaint):
    trained("")
    before = set(Path().iterdir())
    assert run(line) == 1
    assert complaint in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_missing_weights_are_an_error(trained, capsys):
    trained("")
    Path("train.prototxt").write_text(Path("train.prototxt").read_text().replace('name: "fc"', 'name: "new"'))
    assert run("net.prototxt") == 1
    assert "no weights for 'new'" in capsys.readouterr().err
    assert main(["deploy", "-model", "train.prototxt", "net.prototxt"]) == 0
    assert not Path("net.caffemodel").exists()


def test_a_plain_net_keeps_its_preprocessing(trained):
    files = trained("resize_param { height: 9 width: 9 } crop_h: 8 crop_w: 8 scale: 0.01")
    first = deploy(*files, plain=True).net.layer[0]
    assert str(first.transform_param).split() == ["scale:", "0.01", "crop_size:", "8"]
    assert (first.image_data_param.new_height, first.image_data_param.new_width) == (9, 9)
    with pytest.warns(CaffeWarning, match="cannot read crop_h or crop_w"):
        deploy(*trained("crop_h: 8 crop_w: 6"), plain=True)


@pytest.mark.parametrize("transform", ['crop_size: 8 mean_file: "mean.binaryproto" scale: 0.01', "scale: 0.01", ""])
def test_predict_needs_no_flags(trained, transform):
    original = Net(*trained(transform), TEST)
    original.forward()
    Path("out").mkdir()
    assert run("-fold -outputs fc out/net.prototxt") == 0
    Path("mean.binaryproto").unlink()
    assert main(["predict", "photos", "fc.npy", "-model=out/net.prototxt", "-weights=out/net.caffemodel"]) == 0
    assert_close(np.sort(np.load("fc.npy"), axis=0), np.sort(original.blobs["fc"].data, axis=0), WHOLE_NET)


def test_spare_tops_are_no_outputs():
    halves = 'layer { name: "halves" type: "Slice" bottom: "data" top: "left" top: "right" }'
    assert Net(deploy(MEMORY + halves).net).outputs == ["left", "right"]
    assert Net(deploy(MEMORY + halves, outputs=["right"]).net).outputs == ["right"]


def test_a_transform_that_training_ignored_is_not_recorded():
    source = 'layer { name: "d" type: "HDF5Data" top: "data" transform_param { scale: 0.5 } }'
    result = deploy(source + layer("relu", "ReLU", "data"), shapes=(1, 3, 4, 4))
    assert not result.net.layer[0].HasField("transform_param")


def test_images_that_keep_their_proportions_keep_their_resize_param(trained):
    result = deploy(*trained("resize_param { resize_mode: FIT_SMALL_SIZE height: 5 width: 5 }"))
    resize = result.net.layer[0].transform_param.resize_param
    assert (result.inputs["data"], resize.height, resize.width) == ((1, 3, 5, 6), 5, 5)


def test_an_input_that_lacks_its_shape():
    result = deploy('input: "x"\n' + layer("relu", "ReLU", "x", "x") + layer("y", "TanH", "x"), shapes={"x": (2, 3)})
    assert result.outputs == {"y": (2, 3)}


def test_a_layer_keeps_its_weights_when_its_namesake_goes():
    net = Net(text := FC + layer("fc", "InnerProduct", "data", "second", PRODUCT), TEST)
    net.save("twins.caffemodel")
    kept = Net(deploy(text, "twins.caffemodel", outputs=["second"]).net)
    assert np.array_equal(kept.params["fc"][0].data, net.layers[-1].blobs[0].data)


def test_a_net_that_silences_all_its_ends():
    assert list(deploy(FC + 'layer { name: "hush" type: "Silence" bottom: "fc" }').outputs) == ["fc"]


def test_names_of_classes_that_an_earlier_net_left_are_pointed_out(tmp_path):
    (tmp_path / "net_labels.txt").write_text("cat\ndog\n")
    with pytest.warns(CaffeWarning, match=r"net_labels\.txt was there before"):
        deploy(FC + layer("loss", "SoftmaxWithLoss", "fc label")).save(tmp_path / "net.prototxt")
    assert (tmp_path / "net_labels.txt").read_text() == "cat\ndog\n"
