"""A damaged file is read or refused. Each case changes a few bytes or words of a sound one."""

import io
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Net
from caffelite.data import DataTransformer, array_to_datum, decode_datum, parse_datum
from caffelite.data.raw import locate_in_records
from caffelite.errors import CaffeError
from caffelite.formats.darknet import read_darknet
from caffelite.proto.caffe_pb2 import Datum, TransformationParameter
from tests.net.definitions import TWO_LAYERS, two_layers

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = 30 * int(os.environ.get("CAFFELITE_FUZZ_ROUNDS", "4"))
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


def encoded(format):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, format)
    return Datum(data=file.getvalue(), encoded=True)


def read_record(content):
    """Both ways that a Data layer has."""
    transform = DataTransformer(TransformationParameter(), TEST)
    if located := locate_in_records([content, content]):
        transform(located[0], None)
    transform([decode_datum(parse_datum(content), color=True)], None)


def read_prototxt(content):
    Path("net.prototxt").write_bytes(content)
    Net("net.prototxt", TEST)


def damaged_bytes(content, draw):
    at = draw.randrange(len(content) + 1)
    return content[:at] + draw.choice([*BYTES, *[draw.randbytes(1)] * 8]) + content[at + draw.choice([0, 1, 1, 1, 9]) :]


def damaged_words(content, draw):
    parts = re.split(rb'("\w*"|[-\w]+|[{}])', content)
    numbers = [n for n, part in enumerate(parts) if part.isdigit()]
    at = draw.choice(numbers) if draw.random() < 0.6 else draw.randrange(len(parts))
    parts[at] = draw.choice(draw.choice([WORDS, WORDS[:8], parts]))
    return b"".join(parts)


RECORDS = [array_to_datum(np.ones((2, 2, 3), dtype), 1) for dtype in (np.uint8, np.float32)]
KINDS = {
    "caffemodel": (
        lambda: [two_layers().to_proto().SerializeToString()],
        damaged_bytes,
        lambda content: Net(TWO_LAYERS, TEST, weights=content).forward(),
    ),
    "Datum": (
        lambda: [datum.SerializeToString() for datum in RECORDS + list(map(encoded, ["PNG", "JPEG", "BMP", "TIFF"]))],
        damaged_bytes,
        read_record,
    ),
    "cfg": (lambda: [CFG], damaged_words, lambda content: read_darknet(content, None)),
    "prototxt": (lambda: [PROTOTXT, OLD_PROTOTXT], damaged_words, read_prototxt),
}


def damaged(sound, damage, number):
    draw = random.Random(number)
    content = draw.choice(sound)
    for _ in range(draw.randint(1, 3)):
        content = damage(content, draw)
    return content


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make, damage, read = KINDS[kind]
    for content in (sound := make()):
        read(content)
    refused = 0
    for number in range(ROUNDS):
        try:
            read(damaged(sound, damage, number))
        except CaffeError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_a_cfg_whose_pad_overflows():
    with pytest.raises(CaffeError, match=r"<cfg>:2: \[convolutional\].*too large"):
        read_darknet(b"[net]\n[convolutional]\nfilters=1\nsize=65537\npad=1\ndilation=2147483647", None)
