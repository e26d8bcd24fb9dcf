"""Random cfgs, typed carelessly. Whenever OpenCV 4 runs one, `dnn` gives its layers and outputs."""

import struct
from random import Random

import numpy as np
import pytest

from caffelite import dnn
from caffelite.errors import CaffeWarning
from caffelite.formats.darknet.opencv import ACTIVATIONS
from caffelite.testing import WHOLE_NET, assert_close

ANCHORS = {"anchors": ["3,4, 5,2", "1.5,2,3,4,"], "num": [2], "classes": [3]}
# The values that a key may have. With None it is left out.
CONVOLUTION = {
    "filters": [4, 6, 8],
    "size": [1, 2, 3],
    "pad": [1, 1, 1, 2, None],
    "padding": [None, None, 1],
    "stride": [None, 1, 1, 1, 2],
    "groups": [None, None, 1, 2],
    "batch_normalize": [None, 1, 1, 2, "true"],
    **{key: [None] * 9 + [2] for key in ("dilation", "stride_x", "xnor", "share_index", "Stride")},
}
BODY = [
    *[("convolutional", CONVOLUTION)] * 4,
    ("maxpool", {"size": [None, 2, 3, 5], "stride": [None, 1, 1], "padding": [None, None, 1], "stride_y": [None, 2]}),
    ("route", {"layers": [-1, 0, "-1, -2", "-1,", "-1 # , 0"]}),
    ("route", {"layers": [-1], "groups": [2, 3], "group_id": [None, 1]}),
    ("shortcut", {"from": [-1, -2, "-2,0"], "alpha": [None, 0.5], "beta": [None, 0], "weights_type": [None, "x"]}),
    ("sam", {"from": [-1, -2]}),
    ("upsample", {"stride": [None, 2], "scale": [None, 2]}),
    ("reorg", {"stride": [None, 2], "reverse": [None, 1]}),
    ("dropout", {"probability": [0.5]}),
    ("softmax", {"temperature": [None, 2]}),
]
LOGITS = "convolutional", {"filters": [16], "size": [1]}
ENDS = [
    [],
    [("avgpool", {"size": [None, 2]}), ("scale_channels", {"from": [-2]})],
    [("avgpool", {}), ("connected", {"output": [None, 5], "batch_normalize": [None, 1]}), ("cost", {})],
    [
        LOGITS,
        ("yolo", ANCHORS | {"mask": ["0,1", "1, 0"], "scale_x_y": [None, 1.2, "1,2"], "nms_threshold": [None, 0.9]}),
    ],
    [LOGITS, ("region", ANCHORS | {"softmax": [1], "thresh": [None, 0.1], "background": [None, 1]})],
]
NOISE = "", "# note", "; note", "max batches=200", "groups=", "decay=1\ndecay=2", "caf\xe9=1"
SPELLINGS = ["{}={}"] * 12 + [" {} = {}\t", "{0}=1\n{0}={1}", "{}={} // note", "{}={} # note", "{}=\xa0{}"]


def sloppy_cfg(random):
    size = random.choice([16, 16, 15, 2])
    sections = [("net", {"width": [size], "height": [size], "channels": [4]}), BODY[0]]
    sections += random.choices(BODY, k=random.randint(1, 4)) + random.choice(ENDS)
    lines = []
    for name, keys in sections:
        lines += [f"[{name}]" + random.choice(["", "", " # note"]), random.choice(NOISE)]
        for key, values in keys.items():
            if (value := random.choice(values)) is not None:
                lines.append(random.choice(SPELLINGS).format(key, value))
        if name != "net" and random.random() < 0.3:
            lines.append(f"activation={random.choice(ACTIVATIONS)}")
    return random.choice(["\n", "\r\n"]).join(lines).encode(random.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))


def outputs(module, text, weights, x):
    net = module.readNetFromDarknet(np.frombuffer(text, np.uint8), np.frombuffer(weights, np.uint8))
    net.setInput(x)
    names = net.getUnconnectedOutLayersNames()
    layers = [(name, net.getLayer(name).type) for name in net.getLayerNames()]
    return layers, dict(zip(names, net.forward(names), strict=True))


@pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")
@pytest.mark.parametrize("seed", range(40))
def test_a_sloppy_cfg_gives_what_opencv_gives(seed, cv2):
    random, rng = Random(seed), np.random.default_rng(seed)
    weights = struct.pack("<3iq", 0, 2, 5, 0) + rng.uniform(0.01, 0.1, 50_000).astype("<f4").tobytes()
    x = rng.normal(size=(1, 4, 16, 16)).astype(np.float32)
    for _ in range(50):
        text = sloppy_cfg(random)
        try:
            layers, expected = outputs(cv2.dnn, text, weights, x)
        except cv2.error:
            continue
        our_layers, ours = outputs(dnn, text, weights, x)
        assert our_layers == layers
        assert {name: y.shape for name, y in ours.items()} == {name: y.shape for name, y in expected.items()}
        for name, y in ours.items():
            assert_close(y, expected[name], WHOLE_NET)
        return
    pytest.fail("OpenCV ran none of the cfgs")


def test_a_head_that_suppresses_is_one_layer(cv2):
    head = "[region] classes=1 num=1 anchors=3,3 softmax=1"
    text = np.frombuffer("\n".join(f"[net] [convolutional] filters=6 size=1 {head}".split()).encode(), np.uint8)
    weights = struct.pack("<3iq", 0, 2, 5, 0) + np.random.default_rng(0).random(24, np.float32).tobytes()
    image = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    ours, theirs = (module.readNetFromDarknet(text, np.frombuffer(weights, np.uint8)) for module in (dnn, cv2.dnn))
    np.testing.assert_equal(ours.getLayersShapes([1, 3, 6, 8]), theirs.getLayersShapes([1, 3, 6, 8]))
    assert ours.getLayersCount("Region") == 1
    models = dnn.DetectionModel(ours), cv2.dnn.DetectionModel(theirs)
    for model in models:
        model.setInputParams(1 / 255, (8, 6))
    assert_close(*(model.detect(image, 0.1)[1] for model in models), WHOLE_NET)
    assert len(ours.getPerfProfile()[1]) == len(theirs.getPerfProfile()[1])


def test_a_key_that_only_darknet_heeds_is_a_warning():
    with pytest.warns(CaffeWarning, match=r":5: dilation=2 in \[convolutional\] is ignored, as it is by OpenCV"):
        dnn.readNetFromDarknet(b"[net]\n[convolutional]\nfilters=2\nsize=3\ndilation=2")


def test_a_cfg_that_opencv_cannot_read_is_read_as_darknet_does():
    net = dnn.readNetFromDarknet(b"[net]\n[upsample]\n[activation]\nactivation=relu6")
    net.setInput(np.full((1, 3, 1, 1), 7.0))
    assert np.array_equal(net.forward(), np.full((1, 3, 2, 2), 6))
