"""BVLC Caffe's tools and ours write the same bytes, and read each other's."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.cli.demo import write_files
from caffelite.data import Dataset
from caffelite.db import open_db

READER = 'layer {{ name: "d" type: "Data" top: "x" top: "l" data_param {{ source: "{}" backend: {} batch_size: 1 }} }}'


@pytest.fixture
def theirs(bvlc, run):
    def theirs(line):
        tool, *arguments = line.split()
        return subprocess.run([bvlc / tool, *arguments], check=True, capture_output=True, text=True).stderr

    return theirs


def records(path):
    with open_db(path) as db:
        return list(db)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-backend leveldb",
        "-gray",
        "-resize_height 33 -resize_width 20 -check_size",
        "-resize_height 45 -resize_width 60 -gray",
        "-encoded",
        "-encode_type png",
        "-encoded -resize_height 70 -resize_width 80",
        "-encode_type png -gray -resize_height 7 -resize_width 5",
    ],
)
def test_convert_imageset(run, theirs, flags):
    photo = Image.fromarray(np.random.default_rng(1).integers(256, size=(90, 120, 4), dtype=np.uint8))
    for mode in "RGBA", "RGB", "L", "LA", "P", "1":
        photo.convert(mode).save(f"{mode}.png")
    Path("list.txt").write_text("".join(f"{file} {n - 1}\n" for n, file in enumerate(sorted(Path().glob("*.png")))))
    run(f"convert_imageset {flags} ./ list.txt ours")
    theirs(f"convert_imageset {flags} ./ list.txt theirs")
    assert records("ours") == records("theirs")


def test_mean_and_mnist(run, theirs):
    noise = np.random.default_rng(2)
    Path("x").write_bytes(np.array([0x803, 30, 4, 5], ">u4").tobytes() + noise.bytes(600))
    Path("y").write_bytes(np.array([0x801, 30], ">u4").tobytes() + bytes(range(30)))
    for name, tool in ("ours", run), ("theirs", theirs):
        tool(f"convert_mnist_data x y {name}")
        tool(f"compute_image_mean {name} {name}.binaryproto")
    assert records("ours") == records("theirs")
    assert Path("ours.binaryproto").read_bytes() == Path("theirs.binaryproto").read_bytes()


def test_bvlc_trains_from_our_databases(theirs, backend):
    write_files(backend)
    solver = Path("lenet_solver.prototxt")
    solver.write_text(solver.read_text().replace("max_iter: 750", "max_iter: 30 test_initialization: false"))
    solver.write_text(solver.read_text().replace("test_interval: 250", "test_interval: 30"))
    log = theirs("caffe train -solver lenet_solver.prototxt")
    assert float(re.findall(r"accuracy = ([\d.]+)", log)[-1]) > 0.4


def test_other_peoples_databases_read_as_in_bvlc_and_stay_untouched(run, theirs, corpus):
    markers = [*corpus.rglob("data.mdb"), *corpus.rglob("CURRENT")]
    assert markers
    for number, marker in enumerate(markers):
        source, backend = marker.parent, "LMDB" if marker.suffix else "LEVELDB"
        before = {file: file.read_bytes() for file in source.iterdir() if file.is_file()}
        Path(f"copy{number}").mkdir()  # Caffe writes to what it reads
        for file in before:
            shutil.copyfile(file, f"copy{number}/{file.name}")
        Path("ours.prototxt").write_text(READER.format(source, backend))
        Path("theirs.prototxt").write_text(READER.format(f"copy{number}", backend))
        caffelite.Net("ours.prototxt", caffelite.TEST).save("w.caffemodel")
        for name, tool in ("ours", run), ("theirs", theirs):
            outputs = f"{name}_x{number},{name}_l{number}"
            tool(f"extract_features w.caffemodel {name}.prototxt x,l {outputs} {len(Dataset(source))} lmdb")
        for blob in "xl":
            assert records(f"ours_{blob}{number}") == records(f"theirs_{blob}{number}"), source
        assert {file: file.read_bytes() for file in source.iterdir() if file.is_file()} == before
