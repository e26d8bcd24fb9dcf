"""The commands that show, run and upgrade a net."""

import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from caffelite import TRAIN, Net, draw, io
from caffelite.cli import main
from caffelite.proto import read_binary, read_net, write_binary
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.tools.summary import summarize

NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [2, 3, 4, 4] } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "h"
        convolution_param { num_output: 6 kernel_size: 3 group: 3 } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "fc" type: "InnerProduct" bottom: "h" top: "y" inner_product_param { num_output: 5 } }
layer { name: "extra" type: "TanH" bottom: "h" top: "z" include { phase: TRAIN } }
"""
COLORS = """input: "x" input_dim: [1, 3, 2, 2]
layers { name: "mean" type: POOLING bottom: "x" top: "y" pooling_param { pool: AVE global_pooling: true } }"""
PREDICT = "predict -model colors.prototxt -weights colors.caffemodel"
ODD = r'[bold]:smile:<b>"&amp;\N{a|b}'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("odd.prototxt").write_text(NET.replace('"conv"', repr(ODD)).replace('"y"', repr(ODD + "\x1b")))
    Path("colors.prototxt").write_text(COLORS)
    write_binary("colors.caffemodel", NetParameter(layers=[{"name": "mean", "type": "POOLING"}]))
    Path("images").mkdir()
    Image.new("RGB", (5, 3), (30, 20, 10)).save("images/a.PNG")

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return "".join(capsys.readouterr())

    return run


def test_summary_counts():
    assert summarize(Net(NET, TRAIN)) == [
        ("x", "Input", [(2, 3, 4, 4)], 0, 0, 384),
        ("conv", "Convolution", [(2, 6, 2, 2)], 60, 48 * 9, 192),
        ("relu", "ReLU", [(2, 6, 2, 2)], 0, 0, 0),
        ("fc", "InnerProduct", [(2, 5)], 125, 240, 40),
        ("extra", "TanH", [(2, 6, 2, 2)], 0, 0, 192),
    ]


@pytest.mark.parametrize(
    ("kind", "ends", "settings", "expected"),
    [
        ("Deconvolution", 'top: "y"', "convolution_param { num_output: 5 kernel_size: 2 stride: 2 }", 48 * 5 * 4),
        ("InnerProduct", 'top: "y"', "inner_product_param { num_output: 5 transpose: true }", 48 * 5),
        ("InnerProduct", 'top: "h"', "inner_product_param { num_output: 5 }", 48 * 5),
        ("LSTM", 'bottom: "cont" top: "y"', "recurrent_param { num_output: 5 }", 2 * 6 * 20 * (4 + 5)),
    ],
)
def test_summary_counts_the_products_in_a_layer_s_formula(kind, ends, settings, expected):
    definition = f"""
        input: "x" input_shape {{ dim: [2, 6, 2, 2] }} input: "cont" input_shape {{ dim: [2, 6] }}
        layer {{ name: "relu" type: "ReLU" bottom: "x" top: "h" }}
        layer {{ name: "it" type: "{kind}" bottom: "h" {ends} {settings} }}"""
    assert summarize(Net(definition, TRAIN))[-1].multiply_adds == expected


def test_summary_prints_names_as_they_are_and_totals(run):
    output = run("summary odd.prototxt")
    assert ODD in output and "Total (4) 185 672 616 bytes" in " ".join(output.split())


@pytest.mark.parametrize(("phase", "boxes"), [(None, 4), (0, 4), (1, 3)])
def test_a_drawing_stacks_in_place_layers_and_obeys_the_phase(phase, boxes):
    nodes = draw.get_pydot_graph(NET, phase=phase).get_nodes()
    labels = [node.get("label") for node in nodes if node.get_name().startswith("layer")]
    assert len(labels) == boxes and all(word in labels[1] for word in ("conv", "3x3, group 3", "relu"))


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_names_stay_text_in_drawings(run):
    run("draw odd.prototxt net.svg")
    texts = {"".join(text.itertext()).strip() for text in ElementTree.parse("net.svg").findall(".//{*}text")}
    assert {ODD, ODD + r"\x1b"} <= texts


def test_what_drawing_lacks_is_named(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs Graphviz" in run("draw odd.prototxt net.png", status=1)
    monkeypatch.setitem(sys.modules, "pydot", None)
    assert "caffelite[plot]" in run("draw odd.prototxt net.png", status=1)


@pytest.mark.parametrize("labels", ["blue\ngreen\nred", "\ufeffblue \r\n\r\ngreen\r\nred\r\n\r\n"])
def test_predict_names_the_best_classes(run, labels):
    Path("labels.txt").write_bytes(labels.encode())
    output = run(f"{PREDICT} images -labels labels.txt -top 2")
    assert output.split()[:7] == [str(Path("images/a.PNG")), "30.0000", "2", "red", "20.0000", "1", "green"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--channel_swap ''", [30, 20, 10]),
        ("-mean_value 5", [5, 15, 25]),
        ("--mean_value 1,2,3 --input_scale 2 --images_dim 4,4", [18, 36, 54]),
        ("--mean_file mean.binaryproto --raw_scale 510 --center_only", [19, 39, 59]),
    ],
)
def test_predict_saves_outputs(run, flags, expected):
    write_binary("mean.binaryproto", io.array_to_blobproto(np.ones((1, 3, 2, 2))))
    np.save("stack.npy", [io.load_image("images/a.PNG")])
    run(f"{PREDICT} stack.npy images/a.PNG out.npy {flags}")
    np.testing.assert_allclose(np.load("out.npy").squeeze(), [expected] * 2, rtol=1e-5)


@pytest.mark.parametrize("flags", ["", "-images_dim 4,4"])
def test_predict_saves_every_output(run, flags):
    layer = 'layers {{ type: POWER bottom: "y" top: "{}" power_param {{ scale: {} }} }}'
    heads = "".join(layer.format(name, scale) for scale, name in enumerate(["age", "pose/yaw", "pose_YAW"], 1))
    Path("colors.prototxt").write_text(COLORS.replace("[1, 3", "[3, 3") + heads)
    assert "out.pose_yaw.npy, of shape (2, 3" in run(f"{PREDICT} images images out.npy {flags}")
    for scale, file in enumerate(["out.npy", "out.pose_yaw.npy", "out.pose_YAW.2.npy"], 1):
        np.testing.assert_allclose(np.load(file).squeeze() / scale, [[10, 20, 30]] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("images -labels colors.prototxt", "2 labels, but the net scores 3 classes"),
        ("images -ext jpg", "no file that ends in .jpg"),
        ("images -images_dim 1,1", "Cannot crop 2x2"),
        ("images -images_dim 8", "Cannot resize"),
        ("missing.npy", "Could not open file missing.npy"),
        ("colors.prototxt", "not an image"),
    ],
)
def test_predict_explains(run, flags, message):
    assert message in run(f"{PREDICT} {flags}", status=1)


def test_the_upgrade_tools(run):
    Path("solver.prototxt").write_text("solver_type: ADAM")
    run("upgrade_solver_proto_text solver.prototxt solver.prototxt")
    run("upgrade_net_proto_text colors.prototxt new.prototxt")
    run("upgrade_net_proto_binary colors.caffemodel new.caffemodel")
    assert Path("solver.prototxt").read_text() == 'type: "Adam"\n'
    assert Path("new.prototxt").read_text() == str(read_net(COLORS).param)
    assert read_binary("new.caffemodel", NetParameter) == NetParameter(layer=[{"name": "mean", "type": "Pooling"}])


def test_device_query(run, monkeypatch):
    monkeypatch.setenv("CAFFELITE_THREADS", "3")
    assert run("device_query").split()[-2:] == ["Threads:", "3"]
