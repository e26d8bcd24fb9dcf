"""A damaged file is read or refused. Each case changes a few bytes or words of a sound one."""

import io
import random
import re
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Net
from caffelite.data import Dataset, DataTransformer, array_to_datum, decode_datum, parse_datum, writing
from caffelite.data.lists import read_image_list
from caffelite.data.raw import locate_in_records
from caffelite.data.windows import read_windows
from caffelite.db.store import Pieces
from caffelite.errors import CaffeError
from caffelite.formats.darknet import read_darknet
from caffelite.net.scales_file import read_scales
from caffelite.proto import read_weights
from caffelite.proto.caffe_pb2 import Datum, TransformationParameter
from caffelite.tools.logs import parse_log
from tests.hostile.guards import ROUNDS
from tests.net.definitions import TWO_LAYERS, layer, two_layers

pytestmark = pytest.mark.filterwarnings("ignore")

TRIALS = 30 * ROUNDS
BYTES = b"", b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", b"\xff\xff\xff\xff\x07", b"\xff" * 9 + b"\x01"
WORDS = b'0 1 -1 3 65537 2147483647 4294967296 1e39 nan 0.5 1,2 "" "\\377" \xff { } [ ] : # = \\ layer layers'.split()

PROTOTXT = b"""
input: "x" input_dim: 1 input_dim: 2 input_dim: 6 input_dim: 6
layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { name: "w" lr_mult: 1 } include { phase: TEST }
        convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "b" type: "BatchNorm" bottom: "c" top: "c" }
layer { name: "s" type: "Scale" bottom: "c" top: "s" blobs { shape { dim: 2 } data: [1, 2] } }
layer { name: "e" type: "Eltwise" bottom: "c" bottom: "s" top: "e" loss_weight: 1 }
"""
OLD_PROTOTXT = b"""
input: "x" input_shape { dim: [1, 2, 6, 6] }
layers { layer { name: "p" type: "padding" pad: 1 } bottom: "x" top: "p" }
layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 blobs_lr: 1 } bottom: "p" top: "c" }
layers { layer { name: "m" type: "pool" kernelsize: 2 stride: 2 } bottom: "c" top: "m" }
"""
CFG = b"""[net] width=8 height=8 channels=2
[convolutional] filters=4 size=3 pad=1 stride=1 dilation=1 groups=1 batch_normalize=1 activation=leaky
[maxpool] size=2 stride=2 padding=1 [upsample] stride=2 [shortcut] from=-3 [route] layers=-1,0 groups=2 group_id=1
[crop] crop_height=4 crop_width=4 [reorg] stride=2 [convolutional] filters=6
[yolo] classes=1 num=2 mask=1 anchors=1,2,3,4 [avgpool] [connected] output=2 [softmax]
""".replace(b" ", b"\n")
ROBODNN = b"""[net] width=8 height=8 channels=2 mean=1,1 std=1,2 [convolutional] filters=4 size=(3,1) pad=(1,0)
[batchnorm] [maxpool] size=2 stride=2 [transposedconv] filters=4 stride=2 pad=1 outpad=1 [shortcut] from=0
[route] from=1 [reorg] stride=2 [concat] from=6 oned=1 input=-1 [fc] filters=2
""".replace(b" ", b"\n")
WINDOWS = b"# 0\na.png\n3 5 5\n2\n1 0.9 0 0 3 3\n0 0.1 1 1 4 4\n"
LOG = b"I0101 00:00:02.0  7 solver.cpp:1] Iteration 10 (5 iter/s), loss = 1.5"
SCALES = b'version = 1\nin_float = ["a"]\n[ranges]\n"x" = [-1, 2]\n[weights]\n"a" = "ab"'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(format):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, format)
    return Datum(data=file.getvalue(), encoded=True)


def read_record(content):
    """Both ways that a Data layer has."""
    transform = DataTransformer(TransformationParameter(), TEST)
    if located := locate_in_records(Pieces.of([content, content])):
        transform(located[0], None)
    transform([decode_datum(parse_datum(content), color=True)], None)


def saved(content):
    Path("file").write_bytes(content)
    return "file"


def damaged_bytes(content, draw):
    at = draw.randrange(len(content) + 1)
    return content[:at] + draw.choice([*BYTES, *[draw.randbytes(1)] * 8]) + content[at + draw.choice([0, 1, 1, 1, 9]) :]


def damaged_words(content, draw):
    parts = re.split(rb'("\w*"|[-\w]+|[{}])', content)
    numbers = [n for n, part in enumerate(parts) if part.isdigit()]
    at = draw.choice(numbers) if numbers and draw.random() < 0.6 else draw.randrange(len(parts))
    parts[at] = draw.choice(draw.choice([WORDS, WORDS[:8], parts]))
    return b"".join(parts)


FORMATS = "PNG", "JPEG", "BMP", "TIFF", "PPM", "GIF", "WEBP"
RECORDS = [array_to_datum(np.ones((2, 2, 3), dtype), 1) for dtype in (np.uint8, np.float32)]
KINDS = {
    "caffemodel": (
        lambda: [two_layers().to_proto().SerializeToString()],
        damaged_bytes,
        lambda content: Net(TWO_LAYERS, TEST, weights=content).forward(),
    ),
    "Datum": (
        lambda: [datum.SerializeToString() for datum in RECORDS + list(map(encoded, FORMATS))],
        damaged_bytes,
        read_record,
    ),
    "cfg": (lambda: [CFG], damaged_words, lambda content: read_darknet(content, None)),
    "prototxt": (lambda: [PROTOTXT, OLD_PROTOTXT], damaged_words, lambda content: Net(saved(content), TEST)),
    "RoboDNN": (lambda: [ROBODNN], damaged_words, lambda content: read_darknet(content, None, "robodnn")),
    "image list": (lambda: [b"a.png 1\nmy b.png 2"], damaged_words, lambda content: read_image_list(saved(content))),
    "windows": (lambda: [WINDOWS], damaged_words, lambda content: list(read_windows(saved(content)))),
    "scales": (lambda: [SCALES], damaged_words, lambda content: read_scales(saved(content))),
    "log": (lambda: [LOG], damaged_words, lambda content: parse_log(saved(content))),
}


def damaged(sound, damage, number):
    draw = random.Random(number)
    content = draw.choice(sound)
    for _ in range(draw.randint(1, 3)):
        content = damage(content, draw)
    return content


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused(kind):
    make, damage, read = KINDS[kind]
    for content in (sound := make()):
        read(content)
    refused = 0
    for number in range(TRIALS):
        try:
            read(damaged(sound, damage, number))
        except CaffeError:
            refused += 1
    assert 0 < refused < TRIALS


@pytest.mark.parametrize(
    ("kind", "content", "complaint"),
    [
        ("cfg", b"[net]\n[convolutional]\nfilters=1\nsize=65537\npad=1\ndilation=2147483647", ":2: .*too large"),
        ("RoboDNN", b"[net]\n[shortcut]", ":2: from=.* must name an earlier layer"),
        ("scales", b"version = " + b"[" * 5000, "not a file of scales"),
        ("scales", b"version = " + b"9" * 5000, "not a file of scales"),
        ("log", b"I0101 00:00:00.0 7 a:1] Iteration " + b"9" * 5000, "no training progress"),
    ],
    ids=lambda value: value[:20],
)
def test_what_chance_seldom_finds(kind, content, complaint):
    with pytest.raises(CaffeError, match=complaint):
        KINDS[kind][-1](content)


def test_hdf5_weights_that_claim_a_huge_size():
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("data/a/0", (2**20, 2**20), np.float32)
    with pytest.raises(CaffeError, match=r"w\.h5: a blob has the impossible shape"):
        read_weights("w.h5")


def replace_in(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))


def test_hdf5_data_with_a_broken_index():
    with h5py.File("a.h5", "w", libver="earliest") as file:
        file["x"] = [1]
    replace_in("a.h5", b"SNOD", b"????")
    with pytest.raises(CaffeError, match=r"a\.h5.*not a usable HDF5 file"):
        Net(layer("x", "HDF5Data", more=f"hdf5_data_param {{ source: '{saved(b'a.h5')}' batch_size: 1 }}"))


def test_an_lmdb_whose_keys_are_out_of_order():
    with writing("db", "lmdb") as db:
        for number in range(9):
            db.put(f"key {number}", RECORDS[0])
    replace_in("db/data.mdb", b"key 8", b"key 0")
    with pytest.raises(CaffeError, match="corrupt: the keys of page 2 are out of order"):
        list(islice(Dataset("db"), 100))
