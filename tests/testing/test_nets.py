"""`compare`, and the command around it."""

from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeWarning, DataError
from caffelite.testing import EXACT, compare, difference

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 8] } } }'
NOISE = """layer { name: "in" type: "DummyData" top: "x"
    dummy_data_param { shape { dim: [2, 8] } data_filler { type: "gaussian" } } }"""
BODY = """
    layer { name: "ip" type: "InnerProduct" bottom: "x" top: "h"
      inner_product_param { num_output: 6 weight_filler { type: "xavier" } } }
    layer { name: "tanh" type: "TanH" bottom: "h" top: "h" }
    layer { name: "square" type: "Power" bottom: "h" top: "s" power_param { power: 2 } }
    layer { name: "softmax" type: "Softmax" bottom: "s" top: "p" }"""
X = np.random.default_rng(0).normal(size=(3, 8))


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A net's blobs. Its files are in the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("net").write_text(INPUT + BODY)
    net = caffelite.Net("net")
    net.save("weights")
    net.blobs["x"].reshape(X.shape)
    arrays = net.forward(list(net.blobs), x=X)
    np.savez("right.npz", **arrays)
    np.savez("x.npz", x=X)
    np.savez("h.npz", h=arrays["h"])
    np.savez("words.npz", x=["a"])
    np.savez("misspelt.npz", X=X)
    np.savez("reshaped.npz", x=X, h=arrays["h"].T)
    np.save("plain.npy", X)
    np.savez("wrong.npz", **arrays | {"s": arrays["s"] + 0.5 * np.eye(3, 6, 5), "p": arrays["p"] + 1e-3})
    return arrays


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("f64", 1e-9, 1e-6), ("f16", 1e-5, 3e-3), ("bf16", 1e-4, 3e-2)]
)
def test_two_precisions_see_the_same_batch(precision, least, most):
    net, expected = caffelite.Net(NOISE + BODY, precision=precision), caffelite.Net(NOISE + BODY)
    net.copy_from(expected.to_proto().SerializeToString())
    differences = compare(net, expected)
    assert list(differences) == ["h", "s", "p"]
    assert all(least < found.largest < most and not found.complaint for found in differences.values())


def test_an_input_that_is_overwritten_is_not_taken_from_the_record():
    text = INPUT + 'layer { name: "exp" type: "Exp" bottom: "x" top: "x" }'
    assert not compare(caffelite.Net(text), {"x": np.exp(X)}, {"x": X})["x"].complaint
    assert not compare(caffelite.Net(text, precision="f64"), caffelite.Net(text), {"x": X})["x"].complaint
    with pytest.raises(DataError, match="overwrites it in place"):
        compare(caffelite.Net(text), {"x": np.exp(X)})


def test_an_array_without_a_blob_is_pointed_out(recorded):
    with pytest.warns(CaffeWarning, match=r"no blobs \['prob'\]"):
        compare(caffelite.Net("net", "weights"), recorded | {"prob": 0})


@pytest.mark.parametrize(
    ("flags", "status", "shown"),
    [
        ("-precision BF16", 0, "hold noise"),
        ("-precision f16 -inputs x.npz", 0, "f16 agrees with f32 in all 3 blobs"),
        ("", 0, "f32 agrees with f64"),
        ("-precision bf16 -against F16 -tolerance 1e-5", 1, "first part at blob 'h'"),
        ("-against right.npz", 0, "h     tanh     0.0e+00  0.0e+00  1.000000\n"),
        ("-against h.npz -inputs x.npz", 0, "in all 1 blobs"),
        (
            "-against wrong.npz",
            1,
            "Blob 's' differs in 1 of 18 elements (tolerance: of_peak 0.0001). The worst:\n  at [0, 5]",
        ),
        ("-against wrong.npz -mismatches 0.1", 1, "first part at blob 'p'"),
        ("-against reshaped.npz", 1, "has shape (3, 6), but (6, 3) is expected"),
        ("-against h.npz", 1, "input 'x' must be given"),
        ("-against x.npz", 1, "none of the expected arrays"),
        ("-inputs misspelt.npz", 1, "Did you mean 'x'"),
        ("-against fp32", 1, "neither a precision"),
        ("-against plain.npy", 1, "plain.npy is not a .npz file"),
        ("-inputs words.npz", 1, "words.npz is not a .npz file of numbers"),
        ("-precision int8", 1, "caffelite quantize"),
    ],
)
def test_the_command(recorded, flags, status, shown, capsys):
    assert main(f"compare -model net -weights weights {flags}".split()) == status
    assert shown in "".join(capsys.readouterr())


def layer(kind, bottom, top, more=""):
    return f'layer {{ name: "{kind}" type: "{kind}" bottom: "{bottom}" top: "{top}" {more} }}\n'


def product(top, weight, bottom="x"):
    settings = f"num_output: 3 bias_term: false weight_filler {{ value: {weight} }}"
    return layer("InnerProduct", bottom, top, f"inner_product_param {{ {settings} }}")


DOUBLE = "scale_param { filler { value: 2 } }"
APART = INPUT + product("a", 1) + layer("Scale", "a", "b", DOUBLE) + layer("TanH", "b", "c") + layer("Exp", "c", "y")
IN_PLACE = INPUT + product("a", 1) + layer("Scale", "a", "a", DOUBLE) + layer("TanH", "a", "a") + layer("Exp", "a", "y")
FOLDED = INPUT + product("a", 2) + layer("TanH", "a", "c") + layer("Exp", "c", "y")
RENAMED = INPUT.replace('"x"', '"input"') + product("1", 2, "input") + layer("TanH", "1", "2") + layer("Exp", "2", "3")


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (APART, IN_PLACE, {"c": "a", "y": "y"}),
        (IN_PLACE, APART, {"a": "c", "y": "y"}),
        (APART, FOLDED, {"b": "a", "c": "c", "y": "y"}),
        (FOLDED, APART, {"a": "b", "c": "c", "y": "y"}),
        (APART, RENAMED, {"y": "3"}),
    ],
)
def test_blobs_are_matched_across_folded_and_in_place_layers(ours, theirs, pairs):
    differences = compare(caffelite.Net(ours), caffelite.Net(theirs), {"x": X})
    assert {name: found.counterpart for name, found in differences.items()} == pairs
    assert not any(found.complaint for found in differences.values())


def test_matching_hides_no_wrong_weights():
    differences = compare(caffelite.Net(APART), caffelite.Net(FOLDED.replace("value: 2", "value: 2.1")), {"x": X})
    assert all(found.complaint for found in differences.values())


@pytest.mark.parametrize(("ours", "theirs"), [(INPUT, NOISE), (NOISE, INPUT)])
def test_the_net_that_has_data_feeds_the_other(ours, theirs):
    net, other = (caffelite.Net(source + layer("Exp", "x", "y")) for source in (ours, theirs))
    assert not compare(net, other)["y"].complaint
    assert other.blobs["x"].data.all()


@pytest.mark.parametrize(
    ("actual", "expected", "cosine"),
    [([3, 4], [4, 3], 0.96), ([1, 2], [-2, -4], -1), ([0], [0], 1), ([0], [1], 0), ([np.inf, 2], [np.inf, 1], 1)],
)
def test_cosine(actual, expected, cosine):
    assert difference(actual, expected, EXACT).cosine == pytest.approx(cosine)


@pytest.mark.parametrize(
    ("flags", "status", "shown"),
    [
        ("-against same.prototxt", 0, "same.prototxt gets the weights in weights"),
        ("-against other.prototxt", 1, "first part at blob 'h'"),
        ("-against other.prototxt -against_weights weights", 0, "in all 3 blobs"),
        ("-against wrong.npz -cosine 0.5", 0, "cosine: at least 0.5"),
        ("-against wrong.npz -cosine 0.99999", 1, "Blob 's' has a cosine of 0.9"),
        ("-against reshaped.npz -cosine 0", 1, "but (6, 3) is expected"),
        ("-cosine 0.9 -tolerance 0.1", 1, "give it alone"),
    ],
)
def test_the_command_with_other_nets_and_cosines(recorded, flags, status, shown, capsys):
    for name in "same.prototxt", "other.prototxt":
        Path(name).write_text(INPUT + BODY)
    other = caffelite.Net("net", "weights")
    other.params["ip"][0].data[...] *= 2
    other.save("other.caffemodel")
    assert main(f"compare -model net -weights weights {flags}".split()) == status
    assert shown in "".join(capsys.readouterr())


def test_the_command_with_an_onnx_model(recorded, capsys):
    pytest.importorskip("onnxruntime")
    assert main(["export", "-model", "net", "-weights", "weights", "net.onnx"]) == 0
    line = "compare -model net -against net.onnx"
    assert main(f"{line} -weights weights".split()) == 0
    assert "in all 3 blobs" in capsys.readouterr().out
    assert main(line.split()) == 1
    assert "first part at blob 'h'" in capsys.readouterr().err
    for content in b"", Path("net.onnx").read_bytes()[:100]:
        Path("net.onnx").write_bytes(content)
        assert main(line.split()) == 1
        assert "ONNX model" in capsys.readouterr().err
