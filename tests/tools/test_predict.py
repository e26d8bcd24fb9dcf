"""`predict` gives a net what its data layer gave it in TEST."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Classifier, Net, io
from caffelite.cli import main
from caffelite.data import read_mask, writing
from caffelite.proto.caffe_pb2 import AnnotatedDatum
from caffelite.tools.segment import segment

FILES = "photos/=cat/0.jpg", "photos/=cat/1.png", "photos/dog/2.jpg"
COPY = 'layer { name: "y" type: "Power" bottom: "x" top: "y" }'
POOL = 'layer { name: "y" type: "Pooling" bottom: "x" top: "y" pooling_param { pool: AVE global_pooling: true } }'
MEAN = "mean_value: [104, 117.5, 123] scale: 0.017"
LIST = 'source: "list.txt" batch_size: 1'
PAIRS = 'source: "pairs.txt" batch_size: 1'
DATABASE = 'data_param { source: "db" batch_size: 1 }'
RESIZE = "-resize_height 12 -resize_width 15"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for number, name in enumerate(FILES):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        size = 17 + 3 * number, 26 - 2 * number
        Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)).save(name)
        Image.new("L", size[::-1]).save(f"{number}.png")
    Path("list.txt").write_text("".join(f"{name} 0\n" for name in FILES))
    Path("pairs.txt").write_text("".join(f"{name} {number}.png\n" for number, name in enumerate(FILES)))

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return "".join(capsys.readouterr())

    return run


def define(kind, settings, transform, body=COPY):
    text = f'layer {{ name: "x" type: "{kind}" top: "x" {settings} transform_param {{ {transform} }} }} {body}'
    Path("net.prototxt").write_text(text)
    net = Net("net.prototxt", TEST)
    net.save("net.caffemodel")
    return net


def deployed(shape, transform="", body=COPY):
    return define("Input", f"input_param {{ shape {{ dim: {shape} }} }}", transform, body)


def predict(run, line, status=0, model="net"):
    return run(f"predict -model {model}.prototxt -weights {model}.caffemodel {line}", status)


def assert_as_trained(run, net):
    expected = [net.forward()["y"] for _ in FILES]
    run("deploy -model net.prototxt -weights net.caffemodel deployed.prototxt")
    for model in "net", "deployed":
        for name, wanted in zip(FILES, expected, strict=True):
            assert "Preprocessing (as trained)" in predict(run, f"{name} out.npy", model=model)
            np.testing.assert_array_equal(np.load("out.npy"), wanted, strict=True)


@pytest.mark.parametrize(
    ("conversion", "transform"),
    [
        (RESIZE, MEAN),
        (RESIZE, f"crop_size: 9 {MEAN}"),
        (RESIZE, 'crop_h: 7 crop_w: 10 mean_file: "mean.binaryproto"'),
        (f"{RESIZE} -gray", 'mean_file: "mean.binaryproto" scale: 0.00390625'),
        (f"{RESIZE} -encode_type png", "crop_size: 9 mean_value: 100"),
        ("-encoded", "crop_size: 9 force_gray: true"),
        ("-encoded", ""),
    ],
)
def test_it_equals_a_data_layer(run, conversion, transform):
    run(f"convert_imageset {conversion} ./ list.txt db")
    if "mean_file" in transform:
        run("compute_image_mean db mean.binaryproto")
    assert_as_trained(run, define("Data", DATABASE, transform))


@pytest.mark.parametrize(
    ("kind", "settings", "transform"),
    [
        ("ImageData", f"image_data_param {{ {LIST} new_height: 9 new_width: 8 is_color: false }}", "scale: 0.5"),
        ("ImageData", f"image_data_param {{ {LIST} new_height: 30 new_width: 31 }}", f"crop_size: 24 {MEAN}"),
        ("DenseImageData", f"dense_image_data_param {{ {PAIRS} new_height: 9 new_width: 8 }}", MEAN),
        ("ImageSegData", f"image_data_param {{ {PAIRS} label_type: PIXEL }}", f"crop_size: 21 {MEAN}"),
        ("ImageSegData", f"image_data_param {{ {PAIRS} label_type: PIXEL }}", "scale_factors: 0.7"),
        ("ImageLabelmapData", f"image_data_param {{ {PAIRS} }}", MEAN),
    ],
)
def test_it_equals_the_layers_that_read_lists(run, kind, settings, transform):
    assert_as_trained(run, define(kind, settings, transform))


@pytest.mark.parametrize(
    "resize",
    ["", "interp_mode: AREA", "resize_mode: FIT_SMALL_SIZE", "resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: 9"],
)
def test_it_equals_annotated_data(run, resize):
    with writing("db") as writer:
        for number, name in enumerate(FILES):
            record = AnnotatedDatum(datum={"data": Path(name).read_bytes(), "encoded": True})
            writer.put(str(number), record.SerializeToString())
    assert_as_trained(
        run, define("AnnotatedData", DATABASE, f"{MEAN} resize_param {{ height: 12 width: 12 {resize} }}")
    )


def test_a_segmenter_that_knew_one_size_gets_that_size(run):
    Path("list.txt").write_text(f"{FILES[0]} 0\n")
    define("ImageData", f"image_data_param {{ {LIST} }}", "")
    predict(run, f"{FILES[2]} out.npy")
    assert np.load("out.npy").shape == (1, 3, 17, 26)


def test_class_names_come_from_the_database_and_go_with_a_deploy_net(run):
    run(f"convert_imageset {RESIZE} photos db")
    define("Data", DATABASE, "mean_value: [0, -999, 0]", POOL)
    assert "deployed_labels.txt" in run("deploy -model net.prototxt -weights net.caffemodel deployed.prototxt")
    for model in "net", "deployed":
        output = predict(run, "photos -top 3", model=model)
        assert output.splitlines()[1].endswith("1  dog")
        assert "Top-1 accuracy: 33.33% (1 of 3)\nTop-3 accuracy: 100.00% (3 of 3)" in output


def test_features_are_not_named_as_classes(run):
    deployed([1, 3, 1, 1], body=POOL)
    Path("net_labels.txt").write_text("first\nsecond\n")
    assert "second" in predict(run, FILES[0])
    assert "second" not in predict(run, f"{FILES[0]} -blobs x")


def test_folders_that_are_no_classes_give_no_accuracy(run):
    deployed([1, 3, 4, 4], body=POOL)
    assert "No accuracy is given" in predict(run, "photos")


def test_a_table_keeps_text_as_text(run):
    deployed([1, 3, 4, 4], "mean_value: [999, 9999, 9999]", POOL)
    Path("names.txt").write_text('=cat\ndog\n"a, b"\n')
    predict(run, "photos out.csv -labels names.txt -top 1")
    header, first, *_ = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["image", "folder", "rank", "class", "name", "score"]
    assert first[:5] == [str(Path(FILES[0])), "'=cat", "1", "0", "'=cat"]
    assert float(first[5]) < 0


def test_chosen_blobs_are_saved_as_arrays_or_as_a_table(run):
    deployed([1, 3, 2, 2], body=POOL)
    predict(run, "photos out.npy -blobs y,x")
    predict(run, "photos out.csv -blobs y,x")
    expected = np.hstack([np.load(name).reshape(3, -1) for name in ("out.npy", "out.x.npy")])
    np.testing.assert_array_equal(
        np.loadtxt("out.csv", np.float32, delimiter=",", skiprows=1, usecols=range(1, 16)), expected
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [0, 20, 40]),
        ("-mean_value 0", [20, 40, 60]),
        ("-input_scale 1,2,3", [0, 20, 60]),
        ("-raw_scale 255", [10, 20, 30]),
        ("-channel_swap '' -raw_scale 25.5 -mean_value 1 -std 4,2,1", [0.5, 0.5, 0]),
    ],
)
def test_flags_replace_the_nets_own_steps(run, flags, expected):
    deployed([1, 3, 2, 2], "mean_value: 10 scale: 2", POOL)
    Image.new("RGB", (5, 3), (30, 20, 10)).save("plain.png")
    predict(run, f"plain.png out.npy {flags}")
    np.testing.assert_allclose(np.load("out.npy").ravel(), expected, atol=1e-6)


def test_ten_crops_are_pycaffes(run):
    product = 'inner_product_param { num_output: 2 weight_filler { type: "xavier" } }'
    deployed([3, 3, 4, 5], body=f'layer {{ name: "y" type: "InnerProduct" bottom: "x" top: "y" {product} }}')
    np.save("stack.npy", stack := [io.load_image(FILES[0])] * 2)
    predict(run, "stack.npy out.npy -images_dim 9,8")
    classifier = Classifier("net.prototxt", "net.caffemodel", (9, 8), raw_scale=255, channel_swap=(2, 1, 0))
    np.testing.assert_allclose(np.load("out.npy"), classifier.predict(stack), rtol=1e-4)


@pytest.mark.parametrize(
    "last",
    [
        'type: "Power"',
        'type: "Reshape" reshape_param { shape { dim: [1, -1] } }',
        'type: "Reshape" reshape_param { shape { dim: [1, 12] } }',
        'type: "BatchNorm" batch_norm_param { use_global_stats: false }',
    ],
)
def test_many_images_give_what_each_gives_alone(run, last):
    net = deployed([1, 3, 2, 2], body=f'layer {{ name: "y" bottom: "x" top: "y" {last} }}')
    np.save("stack.npy", stack := np.random.default_rng(0).random((515, 2, 2, 3), np.float32))
    predict(run, "stack.npy out.npy -raw_scale 1 -channel_swap ''")
    expected = net.forward_all(x=stack.transpose(0, 3, 1, 2))["y"]
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)


def test_large_images_keep_their_order_and_a_bad_one_is_named(run):
    deployed([1, 3, 2, 2], body=POOL)
    Path("large").mkdir()
    for number in range(40):
        Image.new("RGB", (128, 128), (0, 0, number)).save(f"large/{number:02}.png")
    predict(run, "large out.npy")
    assert np.load("out.npy")[:, 0].ravel().tolist() == list(range(40))
    Path("large/30.png").write_text("no image")
    assert "30.png" in predict(run, "large other.npy", status=1)
    assert not Path("other.npy").exists()


def test_the_segmenting_function_takes_pycaffes_images(run):
    deployed([1, 3, 4, 4])
    model = Classifier("net.prototxt", "net.caffemodel", mean=np.array([9, 9, 0]))
    np.testing.assert_array_equal(segment(model, io.load_image(FILES[0])), np.full((17, 26), 2))


def test_a_mask_is_void_outside_the_crop_and_ignores_padding(run):
    deployed([1, 3, 20, 20], "crop_size: 20 mean_value: [999, 0, 999]")
    predict(run, FILES[0])
    assert read_mask("masks/0.mask.png").tolist() == [[[255] * 3 + [1] * 20 + [255] * 3] * 17]


def test_boxes_in_a_padded_image_come_back_to_the_image(run):
    yolo = """layer { name: "net" type: "Parameter" top: "map" parameter_param { shape { dim: [1, 1, 1, 6] } }
            blobs { shape { dim: [1, 1, 1, 6] } data: [0, 0, 0, 0, 30, 30] } }
        layer { name: "y" type: "Region" bottom: "map" top: "y" region_param { classes: 1 anchor: [0.25, 0.25] } }"""
    deployed([1, 3, 8, 8], "resize_param { height: 8 width: 8 resize_mode: FIT_LARGE_SIZE_AND_PAD }", yolo)
    Image.new("RGB", (80, 40)).save("wide.png")
    predict(run, "wide.png out.csv")
    assert Path("out.csv").read_text().splitlines()[1] == "wide.png,0,,1.0,30.0,10.0,50.0,30.0"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-blobs Y", "no blob 'Y'. Did you mean 'y'?"),
        ("-std 1,0,1", "cannot be 0"),
        ("-std 1 -input_scale 1", "not both"),
        ("-input_scale 1,2", "The scale has shape (2,), but the input has 3 channel(s)"),
        ("-mean_value nan", "The mean must be finite"),
        ("-channel_swap 0,1,3", "does not fit"),
    ],
)
def test_mistakes_are_explained(run, flags, message):
    deployed([1, 3, 2, 2], body=POOL)
    assert message in predict(run, f"photos out.csv {flags}", status=1)
    assert not Path("out.csv").exists()
