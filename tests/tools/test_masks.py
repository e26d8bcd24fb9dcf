"""Masks in convert_imageset, db sheet and predict."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite import TEST, Net
from caffelite.data import decode_datum, parse_datum, read_image, read_mask
from caffelite.datasets import ImageFormat, convert_imageset
from caffelite.db import open_db
from caffelite.errors import CaffeWarning, DefinitionError
from caffelite.tools.drawing import class_colour

MASK = np.repeat(np.uint8([[0] * 4 + [2] * 4 + [15] * 4]), 9, axis=0)


@pytest.fixture(autouse=True)
def masks(run):
    picture = Image.fromarray(MASK)
    picture.save("gray.png")
    picture.putpalette(np.random.default_rng(0).bytes(768))
    picture.save("mask.png")
    picture.convert("RGB").save("rgb.png")
    picture.crop((0, 0, 5, 5)).save("small.png")
    Image.fromarray(MASK.astype(np.uint16) * 1000).save("deep.png")
    Path("pairs.txt").write_text("a.png mask.png\nmy a.png deep.png\nb.png gray.png\n")


def records(name):
    with open_db(name) as db:
        return {key: decode_datum(parse_datum(value)) for key, value in db}


def hues(path):
    """The classes up to 20 whose colour, mixed with any gray, is in the picture."""
    pixels = np.unique(np.asarray(Image.open(path), float).reshape(-1, 3), axis=0)
    pixels -= pixels.mean(1, keepdims=True)
    colours = np.array([class_colour(label) for label in range(21)]) * (160 / 255)
    colours -= colours.mean(1, keepdims=True)
    return set(np.flatnonzero((abs(pixels[:, None] - colours).max(2) < 1.5).any(0)))


@pytest.mark.parametrize("flags", ["", "-gray", "-encoded", "-encode_type png"])
def test_masks_keep_their_numbers_through_a_resize(run, flags):
    Path("masks.txt").write_text("mask.png 0\ngray.png 0\n")
    run(f"convert_imageset -masks {flags} -resize_height 18 -resize_width 24 . masks.txt db")
    assert_array_equal(list(records("db").values()), [[MASK.repeat(2, 0).repeat(2, 1)]] * 2)


def test_one_list_makes_two_databases_that_are_in_step(run):
    run("convert_imageset -shuffle -seed 3 . pairs.txt images")
    run("convert_imageset -shuffle -seed 3 -masks . pairs.txt masks")
    images, masks = records("images"), records("masks")
    assert list(images) == list(masks)
    for key, image in images.items():
        name = key.decode().partition("_")[2]
        assert_array_equal(image, read_image(name))
        assert_array_equal(masks[key][0], MASK * (1000.0 if name == "my a.png" else 1))


@pytest.mark.parametrize(
    ("flags", "mask", "complaint"),
    [
        ("", "small.png", "line 2: The mask 'small.png' has 5 x 5 pixels, but its image 'b.png' has 9 x 12"),
        ("-masks -resize_height 4 -resize_width 4", "small.png", "line 2: The mask 'small.png' has 5 x 5"),
        ("-masks", "rgb.png", "The mask has colours"),
        ("-masks -encoded", "deep.png", "line 2: The mask has numbers outside 0..255"),
        ("-masks -encode_type jpg", "mask.png", "Masks are encoded as png"),
    ],
)
def test_a_bad_mask_leaves_no_database(run, flags, mask, complaint):
    Path("pairs.txt").write_text(f"a.png mask.png\nb.png {mask}\n")
    assert complaint in run(f"convert_imageset {flags} . pairs.txt db", status=1)
    assert not Path("db").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [("mask.png", {}), ("rgb.png", {"gray": True}), ("gray.png", {"resize_height": 5, "resize_width": 5})],
)
def test_masks_are_not_taken_for_pictures_in_silence(name, options):
    Path("masks.txt").write_text(f"{name} 0")
    with pytest.warns(CaffeWarning, match="looks like a mask"):
        convert_imageset(".", "masks.txt", "db", ImageFormat(**options))


def test_both_databases_skip_the_same_lines(run):
    Path("pairs.txt").write_text("a.png mask.png\nb.png\nb.png small.png\ngone.png mask.png\nb.png gray.png\n")
    for name in "images", "masks":
        with pytest.warns(CaffeWarning, match="Skipped 2"):
            convert_imageset(".", "pairs.txt", name, ImageFormat(masks=name == "masks"), skip_bad=True)
        assert list(records(name)) == [b"00000000_a.png", b"00000003_b.png"]


def test_inspect_counts_the_pixels_of_each_class(run):
    Path("names.txt").write_text("sky\nroad\ncar\n")
    run("convert_imageset -masks -labels names.txt . pairs.txt db")
    rows = [line.split()[:3] for line in run("db inspect db").splitlines()]
    assert ["0", "sky", "108"] in rows
    assert ["2", "car", "72"] in rows


def test_a_data_layer_resizes_masks_by_the_nearest(run):
    Path("masks.txt").write_text("mask.png 0")
    run("convert_imageset -masks . masks.txt db")
    text = """layer { type: "Data" top: "mask" data_param { source: "db" batch_size: 1 }
                      transform_param { resize_param { height: 18 width: 24 } } }"""
    assert_array_equal(Net(text, TEST).forward()["mask"], [[MASK.repeat(2, 0).repeat(2, 1)]])
    with pytest.raises(DefinitionError, match="only interp_mode: NEAREST"):
        Net(text.replace("24", "24 interp_mode: CUBIC"), TEST)


def test_a_file_name_may_look_like_two(run):
    shutil.copy("a.png", "a.b c.png")
    Path("one.txt").write_text("a.b c.png 1")
    run("convert_imageset . one.txt db")
    assert list(records("db")) == [b"00000000_a.b c.png"]


def test_a_sheet_shows_the_classes_of_a_database_or_a_list(run):
    Image.new("RGB", (12, 9), "gray").save("plain.png")
    Path("pairs.txt").write_text("plain.png mask.png\n")
    run("convert_imageset -masks . pairs.txt db")
    run("db copy db copy")
    for source in "db", "copy", "pairs.txt":
        run(f"db sheet {source} sheet.png")
        assert hues("sheet.png") == {2, 15}


def predict(run, layers, line):
    text = f'layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: [2, 3, 4, 6] }} }} }}\n{layers}'
    Path("net.prototxt").write_text(text)
    Net(text, TEST).save("net.caffemodel")
    halves = np.zeros((8, 12, 3), np.uint8)
    halves[:, :4, 2] = halves[:, 4:, 0] = 255  # blue is channel 0 of the net, and red is channel 2
    Image.fromarray(halves).save("halves.png")
    return run(f"predict -model net.prototxt -weights net.caffemodel -raw_scale 1 halves.png {line}")


SOFTMAX = 'layer { name: "y" type: "Softmax" bottom: "x" top: "y" }'
ARGMAX = 'layer { name: "y" type: "ArgMax" bottom: "x" top: "y" argmax_param { axis: 1 } }'
RED = 'layer { name: "y" type: "Subarray" bottom: "x" top: "y" subarray_param { axis: 1 start: 2 } }'


@pytest.mark.parametrize(("layers", "right"), [(SOFTMAX, 2), (ARGMAX, 2), (RED, 1)], ids=["scores", "classes", "one"])
def test_predict_gives_a_mask_of_the_images_size(run, layers, right):
    Path("names.txt").write_text("sky\nred\nred\n")
    assert f"66.7%    {right}  red\n   33.3%    0  sky" in predict(run, layers, "-labels names.txt")
    assert read_mask("masks/halves.mask.png").tolist() == [[[0] * 4 + [right] * 8] * 8]
    overlay = np.asarray(Image.open("masks/halves.overlay.png"))
    assert overlay[0, 0].tolist() == [0, 0, 255]
    assert abs(overlay[0, -1] - np.dot([160 / 255, 95 / 255], [class_colour(right), (255, 0, 0)])).max() < 1


def test_a_map_that_is_saved_is_drawn_only_on_request(run):
    predict(run, SOFTMAX, "saved.npy")
    assert not Path("masks").exists()
    predict(run, SOFTMAX, "drawn.npy -masks found")
    assert Path("found/halves.overlay.png").exists()
    assert_array_equal(np.load("drawn.npy"), np.load("saved.npy"))
