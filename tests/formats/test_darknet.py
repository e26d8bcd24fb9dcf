"""Darknet's files: as OpenCV 4 reads them, where that is installed, and as Darknet does, against formulas."""

import struct
from itertools import product

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError, CaffeWarning, FormatError, WeightsError
from caffelite.formats import read_darknet, translate_darknet
from caffelite.formats.darknet.cfg import read_cfg
from caffelite.formats.darknet.darknet import Darknet
from caffelite.formats.darknet.opencv import ACTIVATIONS, OpenCV
from caffelite.testing import WHOLE_NET, assert_close

HEADER = struct.pack("<3iq", 0, 2, 5, 0)
ANCHORS = "anchors=3,4,5,2,1.5,6 num=3 classes=3"


def conv(filters, keys=""):
    return f"[convolutional] filters={filters} size=3 pad=1 {keys} "


def cfg(sections):
    return "\n".join(f"[net] width=12 height=8 channels=4 {sections}".split()).encode()


def random_weights(text, dialect=OpenCV):
    """Normal values, but for positive variances."""
    translator, rng = dialect(read_cfg(text, "")), np.random.default_rng(0)
    parts = [
        rng.uniform(0.5, 2, shape) if role == "variance" else rng.normal(0, 0.3, shape)
        for _, role, shape in translator.stored
    ]
    return HEADER + b"".join(part.astype("<f4").tobytes() for part in parts)


def image(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def run(net, x):
    net.blobs["data"].reshape(*x.shape)
    return net.forward(data=x)


@pytest.fixture(scope="module")
def opencv():
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        pytest.skip("this OpenCV does not read Darknet")
    return lambda *files: cv2.dnn.readNetFromDarknet(*(np.frombuffer(file, np.uint8) for file in files))


def assert_same_outputs(ours, theirs, x):
    names = theirs.getUnconnectedOutLayersNames()
    theirs.setInput(x)
    outputs = run(ours, x)
    assert sorted(outputs) == sorted(names)
    for name, expected in zip(names, theirs.forward(names), strict=True):
        assert outputs[name].shape == expected.shape
        assert_close(outputs[name], expected, WHOLE_NET)


ANY_SIZE = {
    **{kind: conv(6, f"activation={kind}") for kind in ACTIVATIONS},
    "batch norm, groups, stride": conv(6, "batch_normalize=1 groups=2 stride=2 activation=leaky"),
    "padding": "[convolutional] filters=3 size=2 padding=2",
    "maxpool": conv(6) + "[maxpool] size=2 stride=1 [maxpool] size=5 stride=1 [maxpool] size=3 padding=0 [maxpool]",
    "classifier": conv(6) + "[dropout] probability=.5 [avgpool] [softmax] groups=1 [cost]",
    "route": conv(6) + conv(2) + "[route] layers=0 [route] layers=-1,1,-3",
    "route groups": conv(6) + "[route] layers=-1 groups=2 group_id=1" + " " + conv(2),
    "reorg": conv(8) + "[reorg] stride=2",
    "upsample": conv(6) + "[upsample] stride=3",
    "shortcut": conv(6) + conv(6) + "[shortcut] from=-2 alpha=.5 activation=leaky",
    "shortcut from fewer": conv(3) + conv(6) + "[shortcut] from=0",
    "shortcut from more": conv(6) + conv(3) + "[shortcut] from=0",
    "scale_channels": conv(6) + "[avgpool] " + conv(6, "activation=logistic") + "[scale_channels] from=0",
    "sam": conv(6) + conv(6, "activation=logistic") + "[sam] from=-2",
    "region": conv(24) + f"[region] {ANCHORS} softmax=1 thresh=.1",
    "region, classfix": conv(24) + f"[region] {ANCHORS} softmax=1 classfix=-1",
    "yolo": conv(16) + f"[yolo] {ANCHORS} mask=2,0 [route] layers=0 " + conv(8) + f"[yolo] {ANCHORS} mask=1",
    "yolo, nms": conv(16) + f"[yolo] {ANCHORS} mask=0,1 scale_x_y=1.2 nms_threshold=.3 thresh=.3",
    "yolo, new_coords": conv(16, "activation=logistic") + f"[yolo] {ANCHORS} mask=0,1 scale_x_y=2 new_coords=1",
}
ONE_SIZE = {
    "connected": conv(2) + "[connected] output=5 activation=leaky [connected] output=3 [softmax]",
    "crop": conv(2) + "[crop] crop_height=4 crop_width=8 [maxpool]",  # OpenCV misplaces any weights after it
    "crop, noadjust": "[crop] crop_height=5 crop_width=5 noadjust=1 " + conv(2),
}


@pytest.mark.parametrize("case", ANY_SIZE | ONE_SIZE)
def test_a_section_gives_what_opencv_gives(case, opencv):
    text = cfg((ANY_SIZE | ONE_SIZE)[case])
    weights = random_weights(text)
    ours = caffelite.Net(translate_darknet(text, weights, "opencv"))
    names = [layer.name for layer in translate_darknet(text, None, "opencv").layer[1:] if "/" not in layer.name]
    assert names == list(opencv(text, weights).getLayerNames())
    batch = 1 if case == "scale_channels" else 2  # where OpenCV fails on more
    for shape in (1, 4, 8, 12), (batch, 4, 16, 10) if case in ANY_SIZE else (batch, 4, 8, 12):
        assert_same_outputs(ours, opencv(text, weights), image(*shape))


@pytest.mark.parametrize("name", ["1.1_body/yolo-fastest-1.1_body", "1.1_coco/yolo-fastest-1.1"])
def test_a_trained_yolo_gives_what_opencv_gives(name, corpus, opencv):
    stem = corpus / f"dog-qiuqiu+Yolo-Fastest/ModelZoo/yolo-fastest-{name}"
    files = [stem.with_name(stem.name + suffix) for suffix in (".cfg", ".weights")]
    ours = caffelite.Net(translate_darknet(*files))
    for size in (320, 320), (192, 256):
        assert_same_outputs(ours, opencv(*(file.read_bytes() for file in files)), abs(image(1, 3, *size)) / 3)


def test_a_normalized_connected_layer_is_read_in_darknets_order():
    rng, x = np.random.default_rng(0), image(2, 4, 8, 12)
    (shift, scale, mean, variance), matrix = rng.uniform(0.5, 2, (4, 3)), rng.normal(size=(3, x[0].size))
    values = np.concatenate([shift, matrix.ravel(), scale, mean, variance]).astype("<f4")
    y = run(
        read_darknet(cfg("[connected] output=3 batch_normalize=1 activation=linear"), HEADER + values.tobytes()), x
    )["bn_0"]
    assert_close(y, (x.reshape(2, -1) @ matrix.T - mean) / np.sqrt(variance + 1e-6) * scale + shift, WHOLE_NET)


def test_a_route_takes_a_group_from_each_source():
    x, text = image(1, 4, 8, 12), cfg("[dropout] [activation] activation=relu [route] layers=0,1 groups=2 group_id=1")
    assert np.array_equal(run(read_darknet(text, HEADER), x)["concat_2"], np.hstack([x[:, 2:], x[:, 2:].clip(0)]))


def local_average(x, size, stride, padding):
    rows, columns = (range(-(padding // 2), n + padding - padding // 2 - size + 1, stride) for n in x.shape[2:])
    means = [[x[..., max(i, 0) : i + size, max(j, 0) : j + size].mean((2, 3)) for j in columns] for i in rows]
    return np.transpose(means, (2, 3, 0, 1))


def shortcut(x, other, alpha=1, beta=1):
    y = x.copy()
    stride, sample = max(other.shape[3] // x.shape[3], 1), max(x.shape[3] // other.shape[3], 1)
    for c, i, j in np.ndindex(*np.minimum(x.shape, other.shape)[1:]):
        place = ..., c, i * sample, j * sample
        y[place] = alpha * x[place] + beta * other[:, c, i * stride, j * stride]
    return y


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def doubled(x):
    return x.repeat(2, 2).repeat(2, 3)


HALF = "[route] layers=-1 groups=2"
DARKNET = {
    "[activation] activation=elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "[activation] activation=hardtan": lambda x: x.clip(-1, 1),
    "[activation] activation=loggy": lambda x: 2 / (1 + np.exp(-x)) - 1,
    "[activation] activation=ramp": lambda x: x.clip(0) + 0.1 * x,
    "[activation] activation=relie": lambda x: np.maximum(x, 0.01 * x),
    "[activation] activation=relu6": lambda x: x.clip(0, 6),
    "[activation] activation=selu": lambda x: 1.0507 * np.where(x > 0, x, 1.6732 * np.expm1(x)),
    "[logistic] [empty] [detection] softmax=0": lambda x: 1 / (1 + np.exp(-x)),
    "[max] [reorg]": lambda x: x,
    "[avg]": lambda x: x.mean((2, 3), keepdims=True),
    "[local_avgpool] stride=2": lambda x: local_average(x, 2, 2, 1),
    "[local_avgpool] size=3": lambda x: local_average(x, 3, 1, 2),
    "[local_avg] size=3 stride=2 padding=0": lambda x: local_average(x, 3, 2, 0),
    "[upsample] scale=3": lambda x: 3 * doubled(x),
    "[reorg3d] stride=2": lambda x: np.hstack([x[..., i::2, j::2] for i, j in product(range(2), repeat=2)]),
    "[softmax]": lambda x: softmax(x.reshape(len(x), -1), 1),
    "[softmax] groups=2 temperature=3": lambda x: softmax(x.reshape(len(x), 2, -1) / 3, 2).reshape(len(x), -1),
    "[softmax] spatial=1": lambda x: softmax(x, 1),
    f"[empty] {HALF} [max] size=1 stride=2 [shortcut] from=0": lambda x: shortcut(x[:, :2, ::2, ::2], x),
    f"[empty] {HALF} [upsample] [shortcut] from=0 beta=2": lambda x: shortcut(doubled(x[:, :2]), x, beta=2),
    f"[empty] {HALF} [route] layers=0 [shortcut] from=1 alpha=3": lambda x: shortcut(x, x[:, :2], alpha=3),
    "[empty] [empty] [shortcut] from=0,1": lambda x: 3 * x,
}


@pytest.mark.parametrize("sections", DARKNET)
def test_a_section_gives_what_darknet_gives(sections):
    net = read_darknet(cfg(sections), HEADER)
    for shape in (1, 4, 8, 12), (2, 4, 10, 6):
        x = 4 * image(*shape)
        (y,), expected = run(net, x).values(), DARKNET[sections](x)
        assert y.shape == expected.shape
        assert_close(y, expected, WHOLE_NET)


def test_a_convolution_is_logistic_unless_it_says_otherwise():
    assert translate_darknet(cfg("[conv] filters=2"), None).layer[-1].type == "Sigmoid"


def test_a_convolution_shares_the_weights_of_another():
    first = conv(4, "batch_normalize=1 activation=leaky")
    weights, x = random_weights(cfg(first), Darknet), image(1, 4, 8, 12)
    shared = read_darknet(cfg(f"{first} {first} share_index=0 {first} share_index=-1"), weights)
    np.testing.assert_equal(run(shared, x), run(read_darknet(cfg(first * 3), weights + weights[20:] * 2), x))


def test_weights_before_version_0_2_have_a_shorter_header():
    text = cfg(conv(2))
    weights = random_weights(text)
    assert translate_darknet(text, struct.pack("<4i", 0, 1, 0, 0) + weights[20:]) == translate_darknet(text, weights)


@pytest.mark.parametrize(("size", "word"), [(0, "short"), (312, "short"), (317, "long")])
def test_weights_of_another_size_are_explained(size, word):
    with pytest.raises(WeightsError, match=f"too {word} for its cfg: it has {size} bytes, but Darknet's .* needs 316"):
        read_darknet(cfg(conv(2)), (HEADER + bytes(400))[:size])


def test_a_web_page_is_not_taken_for_weights():
    with pytest.raises(FormatError, match="not Darknet weights"):
        read_darknet(cfg(conv(2)), b"<!DOCTYPE html>")


MISTAKES = {
    "[convolution]": r"<cfg>:5: unknown section \[convolution\].* Did you mean 'convolutional'",
    "[convolutional]": r":5: \[convolutional\] needs a value for 'filters'",
    "[convolutional] filters=many": ":6: filters=many .* must be a number",
    "[convolutional] filters=0": ":6: .* at least 1",
    "[convolutional] filters=3*8": ":6: .* must be a number",
    "[convolutional] filters=3 share_index=0": ":7: .* must name an earlier convolution",
    "[Gaussian_yolo]": r":5: the section \[gaussian_yolo\] of Darknet is not supported$",
    "[dropout] [net]": ":6: .* a second time",
    "[activation] activation=hard_mish": ":6: .* is not supported$",
    "[upsample] stride=-2": ":6: .* not supported",
    "[convolutional] filters=3 groups=3": ":5: .* group 3 must divide",
    "[convolutional] filters=3 xnor=1": ":7: xnor=1 .* not supported",
    "[convolutional] filters=3 pad=true": ":7: .* write 1 or 0",
    "[activation] activation=leeky": ":6: .* Did you mean 'leaky'",
    "[maxpool] stride:2": ":6: expected .* not 'stride:2'",
    "[dropout] maxpool]": ":6: expected .* not 'maxpool]'",
    "[dropout] [route] layers=1": ":7: .* must name an earlier layer",
    "[reorg] stride=3": ":5: .* stride 3 must divide",
    f"[yolo] {ANCHORS}": r":5: .* need 24 channels, not 4",
    f"[yolo] {ANCHORS} mask=3": ":9: .* beyond the 3 anchors",
    f"[yolo] {ANCHORS} scale_x_y=1,05": ":9: .* a point for decimals",
    conv(24) + f"[region] {ANCHORS} softmax=1 [route] layers=-1 groups=5": "must divide the 288 channels",
    "": "at least one layer",
}


@pytest.mark.parametrize("sections", MISTAKES)
def test_a_mistake_is_explained_with_its_line(sections):
    with pytest.raises(CaffeError, match=MISTAKES[sections]):
        translate_darknet(cfg(sections), None)


def test_the_way_a_cfg_is_typed_does_not_matter():
    typed = (
        b"\xef\xbb\xbf[Net]\r\nWidth = 12\r\n\theight=8 # caf\xe9\r\n\r\n; note\r\nchannels=4\r[ upsample ] \nstride=2"
    )
    assert translate_darknet(typed, None) == translate_darknet(cfg("[upsample] stride=2"), None)


@pytest.mark.parametrize(
    ("keys", "spelling"),
    [
        ("size=2 stride=2", {"kernel_size": 2, "stride": 2}),
        ("size=5 stride=1", {"kernel_size": 5, "stride": 1, "pad": 2}),
        ("size=3 stride=2", {"kernel_size": 3, "stride": 2, "pad": 1, "round_mode": "FLOOR"}),
    ],
)
def test_a_pool_has_bvlcs_spelling_where_that_is_equal(keys, spelling):
    param = translate_darknet(cfg(f"[maxpool] {keys}"), None).layer[-1].pooling_param
    assert param == type(param)(pool="MAX", **spelling)


def test_import_saves_the_same_net(tmp_path):
    text, x = cfg(conv(4, "batch_normalize=1 activation=mish") + ANY_SIZE["yolo"]), image(1, 4, 8, 12)
    paths = [tmp_path / f"net.{suffix}" for suffix in ("cfg", "weights", "prototxt", "caffemodel")]
    paths[0].write_bytes(text)
    paths[1].write_bytes(random_weights(text))
    assert main(["import", *map(str, paths)]) == 0
    saved = caffelite.Net(paths[2], weights=paths[3], strict=True)
    assert run(saved, x)["yolo_5"].shape == (1, 96, 8)
    np.testing.assert_equal(run(saved, x), run(read_darknet(*paths[:2]), x))
    assert main(["import", *map(str, paths[:2] * 2)]) == 1
    assert paths[0].read_bytes() == text


@pytest.mark.parametrize(
    "lines", ["decay=1\ndecay=2", "max batches=200", "groups=", "filters=2 // note", "filters = 2 (classes + 5)"]
)
def test_what_cannot_change_the_result_is_passed_over(lines):
    text = cfg(conv(2))
    assert translate_darknet(text + b"\n" + lines.encode(), None) == translate_darknet(text, None)


DOUBTS = {
    "strde=3": r":7: \[maxpool\] ignores 'strde'. Did you mean 'stride'",
    "size=3": "ignores 'size=3': the value on line 6 counts",
    "-----": "ignores '-----', which is not key=value",
    "activation=relu": ":7: activation=relu .* is ignored",
}


@pytest.mark.parametrize("line", DOUBTS)
def test_a_line_that_does_not_count_is_a_warning(line):
    with pytest.warns(CaffeWarning, match=DOUBTS[line]):
        net = translate_darknet(cfg(f"[maxpool] size=2 {line} jitter=0.3"), None)
    assert net == translate_darknet(cfg("[maxpool] size=2"), None)
