"""The commands that make databases, on good and bad input."""

import gzip
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from shutil import copy

import numpy as np
import pytest
from PIL import Image

from caffelite.data import Dataset, read_image
from caffelite.db import open_db

CLEAN = [("a.png", 3), ("b.png", 1)]
CONVERT = [sys.executable, "-m", "caffelite", "convert_imageset"]


def listed(path):
    """Each record's file name and label."""
    with open_db(path) as db:
        return [(key.decode()[9:], label) for key, (_, label) in zip(db.keys(), Dataset(path), strict=True)]


def leftovers():
    return list(Path().glob("*db*"))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("l.txt", "a.png\t3\nb.png\t1\n", CLEAN),
        ("l.txt", "a.png 3 \nb.png  1 \n", CLEAN),
        ("l.txt", "\ufeffa.png 3\nb.png 1\n", CLEAN),
        ("l.txt", "a.png 3\r\n\r\nb.png 1\r\n", CLEAN),
        ("l.txt", "my a.png 3\né.png 3.0", [("my a.png", 3), ("é.png", 3)]),
        ("l.csv", "file,label\na.png,3\nb.png,1\n", CLEAN),
        ("l.CSV", '\ufeffMy photos\r\n\r\nLabel; File Name\r\n3.0; "a.png"\r\n;\r\n1;b.png ;\r\n', CLEAN),
        ("l.tsv", "\tpath\tclass\n0\ta.png\tdog\n1\tb.png\tcat\n", [("a.png", 1), ("b.png", 0)]),
    ],
)
def test_lists_as_people_save_them(run, name, text, expected):
    Path(name).write_bytes(text.encode())
    run(f"convert_imageset . {name} db")
    assert listed("db") == expected
    assert np.array_equal(Dataset("db")[0][0], read_image(expected[0][0]))


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("l.txt", "a.png 3.7", "", "line 1"),
        ("l.txt", "a.png cat", "", "line 1"),
        ("l.txt", "a.png 3\nzz.png 1\n", "", f"line 2: Could not open file .{os.sep}zz.png"),
        ("l.txt", "a.png 3\nlist.txt 1\n", "", f"line 2: .{os.sep}list.txt: The 16 bytes are not an image"),
        ("l.txt", "zz.png 1\n", "-skip_bad", "no records to write"),
        ("l.txt", "\n", "", "lists no images"),
        ("l.txt", None, "", "Could not open file l.txt"),
        ("l.txt", "a.png 3\nbig.png 1", "-check_size", "line 2: 'big.png' has shape (3, 20, 20)"),
        ("l.txt", "a.png 3", "-resize_width 5", "both be positive"),
        ("l.txt", "a.png 3", "-encode_type gif", "cannot be encoded as 'gif'"),
        ("l.txt", "a.png 3", "-test_db db2", "leaves one database empty"),
        ("l.txt", "a.png 3\nb.png 1", "-test_db ./db -test_fraction 0.5", "a name of its own"),
        ("l.txt", "a.png 0\nzz.png 1", "-test_db db2 -test_fraction 0.5", "zz.png"),
        ("l.csv", "a.png,3\n", "", "has no header"),
        ("l.csv", "file,label\na.png,3.7\n", "", "line 2"),
        ("l.csv", "file,label\na.png,3\nb.png\n", "", "line 3: a row needs both"),
        ("l.csv", "file,label\na.png,3,7\n", "", "line 2: more cells"),
        ("l.csv", "file,label\na.png,3\nb.png,N/A\n", "", "line 3: the label 'N/A' is a name"),
        ("l.csv", "file,label\na.png,cat\nb.png,Cat\n", "", "look alike"),
        ("l.csv", "file,label\na\0.png,1\n", "", "line 2: Could not open"),
        ("l.csv", "file,label\na.png,cat\n", "-labels list.txt", "not in the label map"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(run, name, text, flags, message):
    Image.new("RGB", (20, 20)).save("big.png")
    if text is not None:
        Path(name).write_text(text)
    assert message in run(f"convert_imageset {flags} . {name} db", status=1)
    assert not leftovers()


def test_a_list_without_labels_gets_a_warning(run):
    Path("list.txt").write_text("a.png\n")
    assert "has no labels" in run("convert_imageset . list.txt db")
    assert listed("db") == [("a.png", 0)]


def test_an_accent_may_be_spelt_either_way(run):
    Path("list.txt").write_bytes("e\u0301.png 1".encode())
    run("convert_imageset . list.txt db")
    assert np.array_equal(Dataset("db")[0][0], read_image("é.png"))


def test_skipping_counts_what_it_skips(run):
    Path("list.txt").write_text("a.png 3\nzz.png 1\nb.png cat\nb.png 1\n")
    output = run("convert_imageset . list.txt -skip_bad db")
    assert "Skipped 1 of 3 images" in output and "Skipped 1 of the lines" in output
    assert listed("db") == CLEAN


def test_an_existing_database_is_left_alone(run, backend):
    run(f"convert_imageset . list.txt db -backend {backend}")
    assert "already exists" in run("convert_imageset -gray . list.txt db", status=1)
    assert listed("db") == CLEAN


@pytest.mark.skipif(sys.platform == "win32", reason="limits a file's size with ulimit")
def test_a_write_that_finds_no_room_leaves_nothing(run, backend, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a truncated file
    flags = f"-resize_height 300 -resize_width 300 -backend {backend} . list.txt db".split()
    done = subprocess.run(["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *CONVERT, *flags], capture_output=True)
    assert done.returncode == 1 and b"caffelite: error:" in done.stderr
    assert not leftovers()


@pytest.mark.skipif(os.name == "nt", reason="there, drafts of a killed process are not removed")
def test_a_killed_conversion_leaves_no_database(run):
    Path("list.txt").write_text("a.png 1\n" * 50_000)
    with subprocess.Popen([*CONVERT, ".", "list.txt", "db"], stderr=subprocess.DEVNULL) as process:
        while not leftovers() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode and not Path("db").exists()
    Path("list.txt").write_text("a.png 1\n")
    run("convert_imageset . list.txt db")
    assert leftovers() == [Path("db")]


def test_class_folders_are_mapped_shuffled_and_split(run):
    for name, count in {"dog": 20, "cat": 10, ".hidden": 1}.items():
        Path("pets", name).mkdir(parents=True)
        for number in range(count):
            copy("a.png", f"pets/{name}/{number}.PNG")
    for suffix, seed in enumerate([1, 1, 2]):
        run(f"convert_imageset pets train{suffix} -test_db test{suffix} -seed {seed}")
    train, test = listed("train0"), listed("test0")
    assert Path("train0/labels.txt").read_text() == Path("test0/labels.txt").read_text() == "cat\ndog\n"
    assert Counter(label for _, label in test) == {0: 2, 1: 4} and len({*train, *test}) == 30
    assert all(label == name.startswith("dog") for name, label in train) and train != sorted(train)
    assert listed("train1") == train and set(listed("test2")) != set(test)


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "item"),
    [
        ((3, 2, 4, 5), np.uint8, "", (2, 4, 5)),
        ((3, 4, 5), np.float64, "", (1, 4, 5)),
        ((3, 7), np.int32, "", (7, 1, 1)),
        ((3, 4, 5, 1), np.uint8, "-channels_last", (1, 4, 5)),
    ],
)
def test_arrays(run, shape, dtype, flags, item):
    images = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    np.save("x.npy", images)
    np.save("y.npy", ["b", "a", "b"])
    run(f"convert_arrays x.npy y.npy db {flags}")
    arrays, labels = zip(*Dataset("db"), strict=True)
    assert np.array_equal(arrays, images.reshape(3, *item)) and labels == (1, 0, 1)


@pytest.mark.parametrize(("labels", "message"), [([1, 2], "one label each"), ([1, 2.5, np.nan], "item 1")])
def test_bad_array_labels(run, labels, message):
    np.save("x.npy", np.zeros((3, 2)))
    np.save("y.npy", labels)
    assert message in run("convert_arrays x.npy y.npy db", status=1)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_mnist(run, pack):
    images = pack(np.array([0x803, 2, 1, 2], ">u4").tobytes() + bytes([1, 2, 3, 4]))
    Path("images").write_bytes(images)
    Path("cut").write_bytes(images[:-1])
    Path("labels").write_bytes(pack(np.array([0x801, 2], ">u4").tobytes() + bytes([7, 9])))
    assert "not an IDX file of images" in run("convert_mnist_data labels images db", status=1)
    assert "truncated" in run("convert_mnist_data cut labels db", status=1)
    run("convert_mnist_data images labels db")
    assert [(array.tolist(), label) for array, label in Dataset("db")] == [([[[1, 2]]], 7), ([[[3, 4]]], 9)]


def test_siamese_pairs_are_labelled_by_whether_their_classes_agree(run):
    Path("images").write_bytes(np.array([0x803, 30, 1, 1], ">u4").tobytes() + bytes(range(30)))
    Path("labels").write_bytes(np.array([0x801, 30], ">u4").tobytes() + bytes([0, 1] * 15))
    Path("few").write_bytes(np.array([0x801, 1], ">u4").tobytes() + bytes(1))
    assert "30 images, but few has 1" in run("convert_mnist_siamese_data images few db", status=1)
    run("convert_mnist_siamese_data images labels db")
    pairs = [(*array.ravel() % 2, label) for array, label in Dataset("db")]
    assert (len(pairs), set(pairs)) == (30, {(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1)})


def test_cifar(run):
    for label, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        Path(f"{name}.bin").write_bytes(bytes([label]) + np.repeat(np.uint8([1, 2, 3]), 1024).tobytes())
    run("convert_cifar_data . out leveldb")
    assert [label for _, label in Dataset("out/cifar10_train_leveldb")] == [1, 2, 3, 4, 5]
    assert Dataset("out/cifar10_test_leveldb")[0][0][:, 5, 5].tolist() == [1, 2, 3]
    Path("test_batch.bin").write_bytes(b"<html>")
    assert "test_batch.bin" in run("convert_cifar_data . other", status=1)
