"""The commands that read databases."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.data import Dataset, array_to_datum, read_image, writing
from caffelite.db import open_db
from caffelite.tools.predict import read_mean


@pytest.fixture
def db(run, backend):
    run(f"convert_imageset . list.txt db -backend {backend}")


def test_mean(run, db):
    assert "mean_value channel [2]" in run("compute_image_mean db mean.binaryproto")
    assert np.array_equal(read_mean("mean.binaryproto"), [np.mean([read_image("a.png"), read_image("b.png")], 0)])


@pytest.mark.parametrize("line", ["compute_image_mean db", "db check db", "db sheet db s.png", "db export db out"])
def test_an_empty_database_is_an_error(run, line):
    open_db("db", "new").close()
    assert "has no records" in run(line, status=1)


def test_damaged_and_mixed_records_are_named(run):
    with writing("db") as writer:
        writer.put("a", array_to_datum(np.zeros((1, 2, 2))))
        writer.put("b", array_to_datum(np.full((1, 2, 3), np.nan)))
        writer.put("c", b"\xff\xff")
    assert re.findall(r"record '(.)'", run("db check db", status=1)) == ["b", "c"]
    assert "Damaged  2" in run("db inspect db")
    assert re.search(r"record '[bc]'", run("compute_image_mean db", status=1))


def test_inspect_and_check(run, db):
    output = run("db inspect db")
    assert "Records  2" in output and "3x9x12 (2)" in output and re.search(r"^ +3 +1  #", output, re.MULTILINE)
    assert "All 2 records are sound" in run("db check db")


def test_a_copy_has_the_same_records_in_the_other_format(run, db):
    run("db copy db copy")
    with open_db("db") as original, open_db("copy") as copy:
        assert list(copy) == list(original) and copy.backend != original.backend


def test_the_sheet_shows_true_colours(run):
    with writing("db") as writer:
        writer.append(np.uint8([10, 20, 200]).reshape(3, 1, 1))
    run("db sheet db sheet.png")
    assert Image.open("sheet.png").getpixel((60, 60)) == (200, 20, 10)


def test_an_export_converts_back(run, db):
    run("db export db out")
    run("convert_imageset out out/index.csv again")
    for (array, label), (expected, expected_label) in zip(Dataset("again"), Dataset("db"), strict=True):
        assert np.array_equal(array, expected) and label == expected_label
    assert "already exists" in run("db export db out", status=1)


def test_keys_stay_text_in_an_export(run):
    with writing("db") as writer:
        for key in b"../up", b"=1+1", b"-rf $(x);\n\x1b\xff", b"x" * 400:
            writer.put(key, array_to_datum(np.ones((5, 2, 2)), -1))
    run("db export db out")
    rows = list(csv.DictReader(Path("out/index.csv").read_text().splitlines()))
    assert {file.name for file in Path("out").iterdir()} == {"index.csv", *(row["file"] for row in rows)}
    assert all(re.fullmatch(r"\d{8}\w{,101}\.png", row["file"]) for row in rows)
    assert [row["key"] for row in rows[:3]] == [r"'-rf $(x);\n\x1b\xff", "../up", "'=1+1"]


def test_extract_features(run, db):
    Path("net.prototxt").write_text("""
        layer { name: "d" type: "Data" top: "x" top: "l" data_param { source: "db" batch_size: 2 } }
        layer { name: "f" type: "InnerProduct" bottom: "x" top: "y"
                inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }""")
    net = caffelite.Net("net.prototxt", caffelite.TEST)
    net.save("w.caffemodel")
    assert "no blob 'yy'" in run("extract_features w.caffemodel net.prototxt yy ys 1", status=1)
    run("extract_features w.caffemodel net.prototxt y,l ys,ls 2 leveldb CPU")
    assert np.array_equal([array for array, _ in Dataset("ys")[:2]], net.forward()["y"].reshape(2, 4, 1, 1))
    assert [array.item() for array, _ in Dataset("ls")] == [3, 1, 3, 1]
