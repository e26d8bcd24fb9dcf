"""ImageData, HDF5Data, HDF5Output and WindowData."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite.data import resize
from caffelite.engine import Blob
from caffelite.errors import CaffeError
from caffelite.layers import create_layer
from caffelite.proto import encode_blob, read_layer, write_binary

IMAGES = np.random.default_rng(0).integers(256, size=(5, 3, 30, 40), dtype=np.uint8)
ROWS = np.arange(42).reshape(7, 2, 3)
HEAD = "# 0\n0.png\n3 30 40\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, image in enumerate(IMAGES):
        Image.fromarray(image[::-1].transpose(1, 2, 0)).save(f"{number}.png")
    Image.new("RGB", (2, 2)).save("small.png")
    for name, rows in {"a.h5": np.s_[:4], "b.h5": np.s_[4:], "thin.h5": np.s_[:, 0]}.items():
        with h5py.File(name, "w") as file:
            file["data"], file["label"] = ROWS[rows], ROWS[:, :, 0][rows].reshape(len(ROWS[rows]), -1)[:, 0] / 6
    write_binary("mean", encode_blob(IMAGES[:1, :, :20, :20] / np.float32(3)))
    Path("images").write_text("".join(f"{number}.png {number}\n" for number in range(5)))
    Path("tables").write_text("a.h5\nb.h5\n")
    Path("windows").write_text(f"{HEAD}3\n7 0.9 2 3 20 25\n4 0.1 10 0 39 9\n5 0.4 0 0 9 9\n")


def definition(kind, settings, transform=""):
    field = {"ImageData": "image", "HDF5Data": "hdf5", "WindowData": "window"}[kind]
    transform = transform and f"transform_param {{ {transform} }}"
    return f'name: "d" type: "{kind}" top: "data" top: "label" {field}_data_param {{ {settings} }} {transform}'


class Bare:
    def __init__(self, *arguments):
        self.layer, self.top = create_layer(read_layer(f"phase: TEST {definition(*arguments)}")), [Blob(), Blob()]
        self.layer.setup([], self.top)

    def take(self, batches):
        passes = [self.layer.forward([], self.top) or [blob.peek() for blob in self.top] for _ in range(batches)]
        return [np.concatenate(arrays) for arrays in zip(*passes, strict=True)]


def test_images_come_in_order_and_wrap():
    data, labels = Bare("ImageData", "source: 'images' batch_size: 3 new_height: 9 new_width: 20").take(2)
    assert labels.tolist() == [0, 1, 2, 3, 4, 0]
    assert_array_equal(data, [resize(IMAGES[number % 5], 9, 20) for number in range(6)])


@pytest.mark.parametrize(
    ("text", "count", "labels"),
    [("0.png 3.7\n1.png 0.25", 1, [3.7, 0.25]), ("0.png 1 0 1\n1.png 0 1 1", 3, [[1, 0, 1], [0, 1, 1]])],
)
def test_float_and_vector_labels(text, count, labels):
    Path("list").write_text(text)
    layer = Bare("ImageData", f"source: 'list' batch_size: 2 label_count: {count}")
    assert_array_equal(layer.take(1)[1], np.float32(labels), strict=True)


def test_rows_span_files_and_wrap():
    data, labels = Bare("HDF5Data", "source: 'tables' batch_size: 5").take(3)
    assert_array_equal(labels, np.arange(15) % 7)
    assert_array_equal(data, ROWS[np.arange(15) % 7])


@pytest.mark.parametrize(
    ("kind", "source", "examples"), [("ImageData", "images", IMAGES), ("HDF5Data", "tables", ROWS)]
)
def test_shuffling_gives_each_example_once_per_epoch(kind, source, examples):
    data, labels = Bare(kind, f"source: '{source}' batch_size: 4 shuffle: true").take(len(examples))
    assert_array_equal(data, examples[labels.astype(int)])
    assert_array_equal(np.sort(labels.reshape(4, -1)), [range(len(examples))] * 4)
    assert len(np.unique(labels.reshape(4, -1), axis=0)) > 1


def test_background_windows_come_before_foreground():
    data, labels = Bare("WindowData", "source: 'windows' batch_size: 4 bg_threshold: 0.3", "crop_size: 8").take(1)
    assert labels.tolist() == [0, 0, 0, 7]
    assert_array_equal(data, [resize(IMAGES[0, :, :10, 10:], 8, 8)] * 3 + [resize(IMAGES[0, :, 3:26, 2:21], 8, 8)])


@pytest.mark.parametrize(
    "arguments",
    [
        ("ImageData", "source: 'images' batch_size: 2 shuffle: true rand_skip: 4", "mirror: true"),
        ("HDF5Data", "source: 'tables' batch_size: 2 shuffle: true"),
        ("WindowData", "source: 'windows' batch_size: 4 context_pad: 2", "crop_size: 8 mirror: true"),
    ],
    ids=lambda arguments: arguments[0],
)
@pytest.mark.parametrize("passes", [1, 3, 6])
def test_a_stream_resumes_exactly(arguments, passes):
    first, second = Bare(*arguments), Bare(*arguments)
    first.take(passes)
    second.layer.load_state(first.layer.save_state())
    for resumed, straight in zip(second.take(5), first.take(5), strict=True):
        assert_array_equal(resumed, straight)


BAD = {
    "no image": ("ImageData", "0.png 1\nzz.png 1", r"list, line 2: Could not open file zz\.png"),
    "not an image": ("ImageData", "tables 1", r"line 1: tables.* not an image"),
    "mixed sizes": ("ImageData", "0.png 1\nsmall.png 1", r"line 2: .*\(3, 2, 2\), but '0\.png'"),
    "no table": ("HDF5Data", "a.h5\nzz.h5", r"line 2: .*zz\.h5.*No such file"),
    "not a table": ("HDF5Data", "0.png", "not a usable HDF5 file"),
    "mixed rows": ("HDF5Data", "a.h5 thin.h5", r"thin\.h5.*rows in the first file have \[\(2, 3\)"),
    "no tables": ("HDF5Data", "\n", "lists no file"),
    "short": ("WindowData", f"{HEAD}2\n0 0 1 1 5 5", "line 5: the file ends"),
    "long": ("WindowData", f"{HEAD}0\n0 0 1 1 5 5", "line 5: an image starts with '# index'"),
    "outside": ("WindowData", f"{HEAD}1\n0 0 50 1 55 5", "line 5: the window lies outside 0.png"),
    "no label": ("WindowData", f"{HEAD}1\n0 1 1 1 5 5", "line 5: a foreground window needs a label"),
    "no background": ("WindowData", f"{HEAD}1\n1 1 1 1 5 5", "no background windows"),
}


@pytest.mark.parametrize(("kind", "text", "message"), BAD.values(), ids=BAD)
def test_a_bad_source_is_explained(kind, text, message):
    Path("list").write_text(text)
    with pytest.raises(CaffeError, match=message):
        Bare(kind, "source: 'list' batch_size: 2", "crop_size: 8" * (kind == "WindowData")).take(1)


def test_output_adds_the_rows_of_each_pass_and_resumes():
    layer = create_layer(read_layer('type: "HDF5Output" hdf5_output_param { file_name: "a.h5" }'))
    bottom = [Blob(1, 2, 3), Blob(1)]
    layer.setup(bottom, [])
    for number in 0, 5, 6, 1, 2:
        if number == 1:
            layer.load_state([1])
        bottom[0].assign(ROWS[number])
        bottom[1].assign(number)
        layer.forward(bottom, [])
    with h5py.File("a.h5") as file:
        assert_array_equal(file["data"], ROWS[:3, ..., np.newaxis])
        assert_array_equal(file["label"], np.arange(3).reshape(3, 1, 1, 1))


def test_bvlc_gives_the_same_batches(bvlc):
    Path("edges").write_text(f"{HEAD}4\n0 0 1 1 5 5\n1 1 2 3 20 25\n2 1 10 0 39 9\n3 1 31 22 38 29\n")
    edges = "source: 'edges' batch_size: 200 fg_fraction: 1"
    cases = [
        ("ImageData", "source: 'images' batch_size: 7", "crop_size: 21 mean_value: [1, 2, 3] scale: 0.3"),
        ("ImageData", "source: 'images' batch_size: 7 new_height: 20 new_width: 20", "mean_file: 'mean'"),
        ("ImageData", "source: 'images' batch_size: 7 is_color: false"),
        ("HDF5Data", "source: 'tables' batch_size: 9"),
        ("WindowData", edges, "crop_size: 17 mean_value: 9"),
        ("WindowData", f"{edges} context_pad: 3 scale: 0.5", "crop_size: 17 mirror: true mean_file: 'mean'"),
        ("WindowData", f"{edges} context_pad: 1 crop_mode: 'square' cache_images: true", "crop_size: 16 mirror: true"),
    ]
    for number, case in enumerate(cases):
        Path(f"{number}.prototxt").write_text(f"layer {{ {definition(*case)} }}")
    script = f"""import caffe, numpy
for n in range({len(cases)}):
    net = caffe.Net("%d.prototxt" % n, caffe.TEST)
    numpy.savez(str(n), **net.forward())"""
    subprocess.run([bvlc / "python", "-I", "-c", script], check=True, capture_output=True)
    for number, case in enumerate(cases):
        with np.load(f"{number}.npz") as theirs:
            for ours, name in zip(Bare(*case).take(1), ("data", "label"), strict=True):
                if case[0] == "WindowData":  # the draws differ, but each window comes up in both
                    assert_array_equal(np.unique(ours, axis=0), np.unique(theirs[name], axis=0), str(case))
                else:
                    assert_array_equal(ours, theirs[name], str(case), strict=True)


def test_python_can_exit_while_hdf5_is_being_read():
    """With a lock held by a thread that never runs again, it would hang."""
    code = """
import sys, threading, h5py, caffelite
net, inside = caffelite.Net(sys.argv[1]), threading.Event()
def read():
    with h5py._objects.phil, h5py.File("a.h5"):
        inside.set()
        threading.Event().wait(0.3)
threading.Thread(target=read, daemon=True).start()
inside.wait()
"""
    net = "layer {" + definition("HDF5Data", "source: 'tables' batch_size: 2") + "}"
    subprocess.run([sys.executable, "-c", code, net], check=True, timeout=20)
