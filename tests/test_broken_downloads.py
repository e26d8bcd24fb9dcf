"""Whatever kind of file was meant, what a failed download leaves in its place is named."""

from pathlib import Path

import pytest

import caffelite
from caffelite import dnn
from caffelite.datasets import convert_mnist_data
from caffelite.errors import FormatError
from caffelite.formats import read_darknet

CFG = b"[net]\nwidth=1\nheight=1\nchannels=1\n[convolutional]\nfilters=1\nsize=1\n"
FILE = "db/data.mdb"
STAND_INS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML page": "<!DOCTYPE html>\n<html><body>404</body></html>\n",
}


def source(kind, settings, more=""):
    return lambda: caffelite.Net(f'layer {{ type: "{kind}" top: ["x", "y"] {settings} batch_size: 1 }} {more} }}')


READERS = {
    "image": lambda: caffelite.io.load_image(FILE),
    "image list": source("ImageData", f'image_data_param {{ source: "{FILE}"'),
    "listed image": source("ImageData", 'image_data_param { source: "list.txt"'),
    "HDF5 list": source("HDF5Data", f'hdf5_data_param {{ source: "{FILE}"'),
    "HDF5": source("HDF5Data", 'hdf5_data_param { source: "list.txt"'),
    "windows": source("WindowData", f'window_data_param {{ source: "{FILE}"', "transform_param { crop_size: 1 }"),
    "LMDB": source("Data", 'data_param { source: "db"'),
    "cfg": lambda: read_darknet(FILE, None),
    "Darknet weights": lambda: read_darknet(CFG, FILE),
    "prototxt buffer": lambda: dnn.readNetFromCaffe(Path(FILE).read_bytes()),
    "scales": lambda: caffelite.Net('name: "a"', precision="int8", scales=FILE),
    "IDX": lambda: convert_mnist_data(FILE, FILE, "out"),
}


@pytest.mark.filterwarnings("ignore:.*label")
@pytest.mark.parametrize("verdict", STAND_INS)
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_stand_in_is_named(read, verdict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("db").mkdir()
    Path(FILE).write_text(STAND_INS[verdict])
    Path("list.txt").write_text(FILE)
    with pytest.raises(FormatError, match=verdict):
        read()
