import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Classifier, Net, io
from caffelite.cli import main
from caffelite.tools.detect import detect
from caffelite.tools.drawing import Box, class_colour, outline

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 3, 1, 1] } } }'

# Both find class 1 in the middle half of any image, with a score of 0.75.
SSD = """
layer { name: "net" type: "DummyData" top: "offsets" top: "scores"
        dummy_data_param { shape { dim: [1, 4] } shape { dim: [1, 2] } data_filler {} data_filler { value: 0.75 } } }
layer { name: "priors" type: "PriorBox" bottom: "x" bottom: "x" top: "priors"
        prior_box_param { width: 0.5 height: 0.5 } }
layer { name: "found" type: "DetectionOutput" bottom: "offsets" bottom: "scores" bottom: "priors" top: "found"
        detection_output_param { num_classes: 2 } }
"""
YOLO = """
layer { name: "net" type: "Parameter" top: "map" parameter_param { shape { dim: [1, 1, 1, 7] } }
        blobs { shape { dim: [1, 1, 1, 7] } data: [0, 0, 0, 0, 30, -30, 1.0986123] } }
layer { name: "found" type: "Region" bottom: "map" top: "found" region_param { classes: 2 anchor: [0.5, 0.5] } }
"""


@pytest.fixture(params=[SSD, YOLO], ids=["SSD", "YOLO"])
def predict(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(INPUT + request.param)
    Net("net.prototxt", TEST).save("net.caffemodel")
    for name in "a.png", "a.bmp":
        Image.new("RGB", (200, 120)).save(name)

    def predict(line, status=0):
        assert main(shlex.split(f"predict -model net.prototxt -weights net.caffemodel {line}")) == status
        return "".join(capsys.readouterr())

    return predict


def test_boxes_are_printed_drawn_and_saved(predict):
    Path("labels.txt").write_text("background\ncat\n")
    assert "0.7500 50 30 150 90 1 cat" in " ".join(predict("a.png a.bmp out.npy -labels labels.txt").split())
    np.testing.assert_allclose(np.load("out.npy"), [[n, 1, 0.75, 50, 30, 150, 90] for n in range(2)], rtol=1e-6)
    for name in "a.boxes.png", "a.boxes2.png":
        drawn = np.asarray(Image.open(Path("detections", name))).any(axis=2)
        assert np.flatnonzero(drawn[60]).tolist() == [50, 150]


@pytest.mark.parametrize(
    ("label_map", "status", "message"),
    [
        ('item { name: "17" label: 1 display_name: "cat" }', 0, "1  cat"),
        ('\ufeff# Pets\r\n\r\nitem\r\n{ name: "dog" label: 3 }\r\nitem: { name: "cat" label: 1 }', 0, "1  cat"),
        ("item\ncat\n", 0, "1  cat"),
        ('item { name: "cat" label: -1 }', 1, "map.txt: 'cat' has label -1"),
        ('item { name: "cat" label: 2000000000 }', 1, "map.txt: 'cat' has label 2000000000"),
        ('\nitem { name: "cat" id: 1 }', 1, "map.txt:2"),
    ],
)
def test_labels_may_be_a_label_map(predict, label_map, status, message):
    Path("map.txt").write_bytes(label_map.encode())
    assert message in predict("a.png -labels map.txt", status)


def test_other_outputs_are_saved_beside_the_boxes(predict):
    with Path("net.prototxt").open("a") as net:
        net.write('layer { name: "chances" type: "Sigmoid" bottom: "x" top: "chances" }')
    predict("a.png a.bmp out.npy")
    assert np.load("out.npy").shape == (2, 7)
    np.testing.assert_array_equal(np.load("out.chances.npy"), np.full((2, 3, 1, 1), 0.5))


def test_the_function_takes_pycaffes_images(predict):
    (found,) = detect(Classifier("net.prototxt", "net.caffemodel"), io.load_image("a.png"))
    assert (found.label, found.score, *found.box) == pytest.approx((1, 0.75, 50, 30, 150, 90))


def test_two_captions_of_one_box_both_show():
    outline(picture := Image.new("RGB", (100, 100)), [Box((20.5, 30, 80, 60), label, "cat") for label in (1, 2)])
    assert (picture.getpixel((20, 25)), picture.getpixel((20, 65))) == (class_colour(1), class_colour(2))


def test_a_threshold_leaves_boxes_out(predict):
    assert "0 found" in predict("a.png -threshold 0.8 -boxes here")
    assert not np.asarray(Image.open("here/a.boxes.png")).any()


def test_mistakes_are_explained(predict):
    Path("labels.txt").write_text("cat\n")
    assert "1 labels, but the net found class 1" in predict("a.png -labels labels.txt", status=1)
    assert "a.bmp" in predict("a.png -boxes a.bmp", status=1)
