"""Other people's nets are deployed and folded, with their trained weights or with random ones."""

import csv
import os
from math import prod
from pathlib import Path

import numpy as np
import pytest

from caffelite import Net
from caffelite.deploy import deploy
from caffelite.errors import CaffeError
from caffelite.formats.plain import bvlc

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")

SHAPES = {
    "siamese_train": (1, 2, 28, 28),
    "mnist": (1, 1, 28, 28),
    "lenet/": (1, 1, 28, 28),
    "cifar10": (1, 3, 32, 32),
    "hdf5_classification": (1, 4),
    "yaleB": (1, 262, 1, 1),
    "authorship": (1, 3, 28, 28),
    "NVIDIA": (1, 3, 224, 224),
    "SegNet": (1, 3, 360, 480),
    "": (1, 3, 227, 227),
}
"""By a part of its path, the shape of a training net whose data is not at hand."""
CUTS = {
    "faster_rcnn_end2end": {"outputs": ["rpn_cls_prob_reshape", "rpn_bbox_pred"]},
    "train_test_lstm_RGB": {"outputs": ["fc6"]},
    "reshape_and_slice_routines": {"shapes": {"input": (1, 4, 2, 3)}},
}
"""For the nets whose Python layers are not in the corpus, and the one that declares no input."""
UNREADABLE = {"C3D": "its fork is not supported", "authorship-recognition/lenet.prototxt": "its sizes are left blank"}
MOST_WEIGHTS = 30_000_000


def listed(*kinds):
    if not (folder := os.environ.get("CAFFELITE_CORPUS")):
        return [pytest.param(None, id="no corpus")]
    with Path(folder, "manifest.tsv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]
    return [pytest.param(row, id=row["path"]) for row in rows]


def deployed(model, *weights, **options):
    options |= next((cut for part, cut in CUTS.items() if part in str(model)), {})
    try:
        return deploy(model, *weights, **options)
    except CaffeError as error:
        if "is not known" not in str(error):
            raise
    shape = next(shape for part, shape in SHAPES.items() if part in str(model))
    return deploy(model, *weights, shapes=shape, **options)


def save_random_weights(net, path):
    random = np.random.default_rng(0)
    noise = random.standard_normal(100_003, np.float32)
    for layer in net.layers:
        for blob in layer.blobs:
            if layer.type in ("BatchNorm", "BN", "Scale"):
                blob.assign(random.uniform(0.5, 1, blob.shape))
            else:
                blob.assign(np.resize(noise, blob.shape) / prod(blob.shape[1:] or [100]) ** 0.5)
    net.save(path)


def check(result, row):
    assert result.error <= 1e-4
    assert not any(layer.type == "Dropout" or layer.type.endswith("Loss") for layer in result.net.layer)
    if row["loads_in_bvlc"] == "yes":
        assert not [field.name for layer in result.net.layer for _, field in bvlc.foreign_fields(layer)]


@pytest.fixture(autouse=True)
def away_from_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("row", listed("weights"))
def test_trained(row, corpus):
    check(deployed(corpus / row["prototxt"], corpus / row["path"], fold=True), row)


@pytest.mark.parametrize("row", listed("deploy", "train"))
def test_random(row, corpus):
    for reason in (reason for part, reason in UNREADABLE.items() if part in row["path"]):
        pytest.skip(reason)
    net = Net(deployed(corpus / row["path"]).net)
    if sum(blob.count for blobs in net.params.values() for blob in blobs) > MOST_WEIGHTS:
        assert net.outputs == sorted(deployed(corpus / row["path"], fold=True).outputs)  # its weights take too long
        return
    save_random_weights(net, "net.caffemodel")
    check(deployed(corpus / row["path"], "net.caffemodel", fold=True), row)
    Path("net.caffemodel").unlink()
