"""Other people's nets and models export, and ONNX Runtime agrees with them: `export_onnx` raises if it does not."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from caffelite import TEST, Net, io
from caffelite.formats import export_onnx, import_onnx, read_darknet
from caffelite.proto import read_net
from caffelite.testing.comparison import WHOLE_NET, assert_close
from tests.formats.runtimes import RUNTIMES, assert_agrees

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")


def listed(*kinds):
    if not (folder := os.environ.get("CAFFELITE_CORPUS")):
        return []
    with Path(folder, "manifest.tsv").open(newline="") as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]


MODELS = [row for row in listed("weights", "darknet") if row["prototxt"] != "-"]
DEPLOYED = [row for row in MODELS if row["inputs"] != "-"]


def load(corpus, row, scratch):
    definition, weights = corpus / row["prototxt"], corpus / row["path"]
    if row["kind"] == "darknet":
        return read_darknet(definition, weights)
    net = read_net(definition).param
    for layer in net.layer:
        if layer.type == "Data":  # on a copy, since opening a database writes to it
            source = definition.parent.joinpath(*Path(layer.data_param.source).parts[-2:])
            layer.data_param.source = str(shutil.copytree(source, scratch / source.name, copy_function=shutil.copyfile))
            (scratch / source.name).chmod(0o700)
    return Net(net, weights=weights)


def show_photo(corpus, net):
    blob = next(iter(net.blobs.values()))
    if len(blob.shape) == 4 and blob.shape[1] in (1, 3):
        photo = io.load_image(corpus / listed("image")[0]["path"], color=blob.shape[1] == 3)
        blob.data[...] = np.moveaxis(io.resize_image(photo, blob.shape[2:]), 2, 0)
    return net


@pytest.mark.parametrize("row", MODELS or [None], ids=lambda row: row and row["path"])
def test_a_trained_model_agrees_on_a_photo(corpus, row, tmp_path):
    net = show_photo(corpus, load(corpus, row, tmp_path))
    export = export_onnx(net, tmp_path / "net.onnx")
    assert "batch" not in export.static
    assert len(export.checks) == 2


HEADS = "DetectionOutput", "Yolov3DetectionOutput", "RegionNMS", "Region", "Proposal", "SoftmaxWithLoss", "Accuracy"


def before_the_heads(net, model):
    """The last values before each head, other than priors and labels. A view of a value has no name in the model."""
    layers = [layer.layer_param for layer in net.layers]
    named = {name for node in model.graph.node for name in node.output} | set(net.wiring.fed)
    sources = {top: layer.bottom[0] for layer in layers if layer.bottom for top in layer.top if top not in layer.bottom}

    def nearest(blob):
        return blob if blob in named else nearest(sources[blob])

    heads = [layer for layer in layers if layer.type in HEADS]
    ends = [nearest(blob) for head in heads for blob in head.bottom[: 2 if head.type == "DetectionOutput" else None]]
    return [name for name in ends if name not in net.wiring.fed]


@pytest.mark.parametrize("row", MODELS or [None], ids=lambda row: row and row["path"])
def test_a_trained_model_comes_back_up_to_its_head(corpus, row, tmp_path):
    net, paths = load(corpus, row, tmp_path), [tmp_path / f"net.{kind}" for kind in ("onnx", "prototxt", "caffemodel")]
    export_onnx(net, paths[0], check=False)
    ends = before_the_heads(net, onnx.load(paths[0]))
    result = import_onnx(*paths, shapes={name: blob.shape for name, blob in net.wiring.fed.items()}, outputs=ends)
    feed = {name: np.random.default_rng(0).random(shape) for name, shape in result.inputs.items()}
    actual = Net(*paths[1:], TEST).forward(**feed)
    for name, x in feed.items():
        net.blobs[name].data[...] = x
    net.forward(start=next(name for name, layer in net.layer_dict.items() if layer.layer_param.bottom))
    for name in ends or net.outputs:
        assert_close(actual[name], net.blobs[name].data, WHOLE_NET)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("row", DEPLOYED or [None], ids=lambda row: row and row["path"])
def test_a_trained_model_agrees_in_other_runtimes(corpus, row, runtime, tmp_path):
    run, net = RUNTIMES[runtime](), show_photo(corpus, load(corpus, row, tmp_path))
    export_onnx(net, tmp_path / "net.onnx", check=False)
    assert_agrees(run, net, tmp_path / "net.onnx", {name: net.blobs[name].data.copy() for name in net.inputs})
