"""What each of several solvers takes from the layers that supply data and random numbers."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.db import open_db

COUNT, ROWS = 3, 11
IMAGES = np.arange(ROWS, dtype=np.uint8).reshape(ROWS, 1, 1, 1)
SOURCES = {
    "Data": 'data_param {{ source: "db" batch_size: {} shuffle: {} }}',
    "ImageData": 'image_data_param {{ source: "images.txt" batch_size: {} shuffle: {} }}',
    "HDF5Data": 'hdf5_data_param {{ source: "files.txt" batch_size: {} shuffle: {} }}',
}


@pytest.fixture(autouse=True)
def sources(in_scratch_folder, write_db):
    write_db(IMAGES, range(ROWS))
    Image.new("RGB", (1, 1)).save("dot.png")
    Path("images.txt").write_text("".join(f"dot.png {label}\n" for label in range(ROWS)))
    for number, rows in enumerate(np.split(np.arange(ROWS), [1, 5])):
        with h5py.File(f"{number}.h5", "w") as file:
            file["x"], file["l"] = IMAGES[rows], rows
    Path("files.txt").write_text("0.h5\n1.h5\n2.h5\n")
    Path("windows.txt").write_text("# 0\ndot.png\n3\n1\n1\n9\n" + "".join(f"{n} 1 0 0 0 0\n" for n in range(1, 10)))


@pytest.fixture
def net(monkeypatch):
    def build(kind, fields, rank=0, count=1, phase=caffelite.TRAIN, more=""):
        monkeypatch.setattr("caffelite.device._solver_rank", rank)
        monkeypatch.setattr("caffelite.device._solver_count", count)
        caffelite.set_random_seed(1)
        return caffelite.Net(f'layer {{ name: "d" type: "{kind}" top: "x" top: "l" {fields} }} {more}', phase)

    return build


def labels(net, passes=6):
    return np.concatenate([net.forward()["l"].ravel() for _ in range(passes)]).tolist()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_records_are_dealt_out_in_turn(net, kind, shuffle):
    stream = labels(net(kind, SOURCES[kind].format(2 * COUNT, shuffle)))
    for rank in range(COUNT):
        assert labels(net(kind, SOURCES[kind].format(2, shuffle), rank, COUNT)) == stream[rank::COUNT]
        resumed = net(kind, SOURCES[kind].format(2, shuffle), rank, COUNT)
        resumed.layers[0].skip(4)
        assert labels(resumed, 2) == stream[rank::COUNT][8:]


def test_a_test_net_reads_everything(net):
    assert labels(net("Data", SOURCES["Data"].format(1, False), 1, COUNT, caffelite.TEST)) == [0, 1, 2, 3, 4, 5]


def test_the_others_records_are_not_decoded(net):
    with open_db("db", "write") as db, db.new_transaction() as transaction:
        transaction.put("0002", b"\xff\xff\xff")
    assert labels(net("Data", SOURCES["Data"].format(2, False), 1, 2), 2) == [1, 3, 5, 7]


def test_arrays_are_dealt_out_in_turn(net):
    second = net("MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 }", 1, 2)
    second.set_input_arrays(IMAGES[:8], np.arange(8))
    assert labels(second, 3) == [1, 3, 5, 7, 1, 3]


@pytest.mark.parametrize(
    ("kind", "fields", "more"),
    [
        ("DummyData", 'dummy_data_param { shape { dim: 32 } data_filler { type: "gaussian" } }', ""),
        (
            "DummyData",
            "dummy_data_param { shape { dim: 32 } data_filler { value: 1 } }",
            'layer { name: "o" type: "Dropout" bottom: "l" top: "l" }',
        ),
        (
            "WindowData",
            'window_data_param { source: "windows.txt" batch_size: 16 fg_fraction: 1 } '
            "transform_param { crop_size: 1 }",
            "",
        ),
    ],
)
def test_no_two_draws_are_alike(net, kind, fields, more):
    nets = [net(kind, fields, rank, 2, more=more) for rank in range(2)]
    assert len({tuple(labels(each, 1)) for each in nets for _ in range(3)}) == 6
