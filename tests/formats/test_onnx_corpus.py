"""Other people's nets and models export, and ONNX Runtime agrees with them: `export_onnx` raises if it does not."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from caffelite import Net, io
from caffelite.formats import export_onnx, read_darknet
from caffelite.proto import read_net

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")


def listed(*kinds):
    if not (folder := os.environ.get("CAFFELITE_CORPUS")):
        return []
    with Path(folder, "manifest.tsv").open(newline="") as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]


MODELS = [row for row in listed("weights", "darknet") if row["prototxt"] != "-"]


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


@pytest.mark.parametrize("row", MODELS or [None], ids=lambda row: row and row["path"])
def test_a_trained_model_agrees_on_a_photo(corpus, row, tmp_path):
    net = load(corpus, row, tmp_path)
    blob = next(iter(net.blobs.values()))
    if len(blob.shape) == 4 and blob.shape[1] in (1, 3):
        photo = io.load_image(corpus / listed("image")[0]["path"], color=blob.shape[1] == 3)
        blob.data[...] = np.moveaxis(io.resize_image(photo, blob.shape[2:]), 2, 0)
    export = export_onnx(net, tmp_path / "net.onnx")
    assert "batch" not in export.static
    assert len(export.checks) == 2
