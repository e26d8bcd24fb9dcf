import json
from pathlib import Path

import numpy as np
import pytest

from caffelite import dnn
from caffelite.errors import CaffeError, CaffeWarning
from tests.layers.harness import Alone

PRIORS = np.array([[[0.1055, 0.25, 0.5025, 0.75, -0.5, 0.5, 0.25, 1.5], [1] * 8]])
SCORES = np.array([[0, 0.75, 0, 0, 0, 0, 0.5, 0], [0] * 8])
"""A cat and a dog in the first image of a batch, nothing in the second, and never a cow."""
CAT, DOG = "21 25 100 75", "0 50 50 100"


@pytest.fixture(autouse=True)
def lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes.txt").write_text("007 100 200\nb 10 10\nc 100 200\nd 10 10\n")
    name_classes("cat", "18", "cow")


def name_classes(*names):
    items = (f"item {{ name: {json.dumps(name)} label: {label} }}" for label, name in enumerate(names, 1))
    Path("labels.prototxt").write_text("\n".join(items))


def definition(format="VOC", more="", prefix="run_"):
    return f"""type: "DetectionOutput" detection_output_param {{ num_classes: 4 confidence_threshold: 0.1
        save_output_param {{ output_directory: "out/main" output_name_prefix: "{prefix}" output_format: "{format}"
                             label_map_file: "labels.prototxt" name_size_file: "sizes.txt" {more} }} }}"""


def detector(*settings, **named):
    return Alone(definition(*settings, **named), [np.zeros((2, 8)), SCORES, PRIORS])


def written():
    return {path.name: path.read_text() for path in Path("out/main").glob("*")}


def test_voc_has_a_file_for_each_class_once_all_images_have_come():
    run = detector()
    run.forward()
    assert not Path("out").exists()
    run.forward()
    cats, dogs = f"007 0.75 {CAT}\nc 0.75 {CAT}\n", f"007 0.5 {DOG}\nc 0.5 {DOG}\n"
    assert written() == {"run_cat.txt": cats, "run_18.txt": dogs, "run_cow.txt": ""}


def test_coco_has_numbers_where_the_names_are_numbers():
    detector("COCO", "num_test_image: 2").forward()
    assert json.loads(written()["run_.json"]) == [
        {"image_id": 7, "category_id": "cat", "bbox": [21.1, 25, 79.4, 50], "score": 0.75},
        {"image_id": 7, "category_id": 18, "bbox": [0, 50, 50, 50], "score": 0.5},
    ]


def test_ilsvrc_has_labels_and_padding_is_undone():
    padded = "resize_param { resize_mode: FIT_LARGE_SIZE_AND_PAD height: 100 width: 100 }"
    detector("ILSVRC", f"num_test_image: 2 {padded}").forward()
    assert written() == {"run_.txt": "007 1 0.75 21 0 100 100\n007 2 0.5 0 50 50 100\n"}


def test_the_next_test_replaces_its_own_files_and_no_others():
    run = detector("ILSVRC", "num_test_image: 2")
    run.forward()
    Path("out/main/notes").write_text("mine")
    run.bottom[1].data[0, 1] = 0
    run.forward()
    assert written() == {"run_.txt": f"007 2 0.5 {DOG}\n", "notes": "mine"}


def test_after_resuming_only_a_whole_test_is_written():
    interrupted, resumed = detector(), detector()
    interrupted.forward()
    resumed.layer.load_state(interrupted.layer.save_state())
    for _ in range(2):
        resumed.forward()
    assert not written()
    resumed.forward()
    assert written()["run_cat.txt"] == f"007 0.75 {CAT}\nc 0.75 {CAT}\n"


@pytest.mark.parametrize("name", ["../cat", "/tmp/cat", "a/b", "..\\cat", "C:cat"])
def test_a_class_name_cannot_lead_out_of_the_folder(name):
    name_classes(name, "dog", "cow")
    with pytest.raises(CaffeError, match="is not a plain file name"):
        detector(prefix="")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["voc"], "one of VOC, COCO, ILSVRC, not 'voc'"),
        (["VOC", "num_test_image: 5"], "from 1 to the 4 images of sizes.txt"),
        (["VOC", "num_test_image: 0"], "from 1 to the 4 images"),
        (["COCO", "", "../"], "is not a plain file name"),
    ],
)
def test_a_mistake_is_explained(settings, complaint):
    with pytest.raises(CaffeError, match=complaint):
        detector(*settings)


def test_every_class_needs_a_name():
    name_classes("cat", "dog")
    with pytest.raises(CaffeError, match=r"label 3 has no name in labels\.prototxt"):
        detector()


def test_a_folder_that_cannot_be_made_is_explained():
    Path("out").write_text("")
    with pytest.raises(CaffeError, match="Could not write out"):
        detector("VOC", "num_test_image: 2").forward()


def test_a_net_whose_lists_are_missing_still_detects():
    Path("sizes.txt").unlink()
    with pytest.warns(CaffeWarning, match=r"writes no files.*sizes\.txt"):
        run = detector()
    assert run.forward()[0].shape == (1, 1, 2, 7)


def test_dnn_writes_nothing():
    inputs = {"offsets": np.zeros((2, 8)), "scores": SCORES, "priors": PRIORS}
    Path("net.prototxt").write_text(
        "".join(f'input: "{name}" input_shape {{ dim: {list(x.shape)} }} ' for name, x in inputs.items())
        + f'layer {{ name: "found" bottom: {list(inputs)} top: "found" {definition("VOC", "num_test_image: 2")} }}'
    )
    net = dnn.readNetFromCaffe("net.prototxt")
    for name, x in inputs.items():
        net.setInput(x.astype(np.float32), name)
    assert net.forward()[0, 0, :, 1].tolist() == [1, 2]
    assert not Path("out").exists()
