"""Other people's trained models, on photographs, against OpenCV 4."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest

from caffelite import dnn
from caffelite.testing import WHOLE_NET, assert_close

FIXED_SIZE = ("InnerProduct",)
PIXELS = {"lenet": (1 / 255, 0), "cifar10": (1, 120), "triplet": (1, 0), "yolo": (1 / 255, 0), "detect.": (1 / 255, 0)}
"""The scale and the mean by a part of the weights' name, where they are not 1 / 128 and 127.5."""


def listed(kinds):
    manifest = Path(os.environ.get("CAFFELITE_CORPUS", ""), "manifest.tsv")
    rows = csv.DictReader(manifest.read_text().splitlines(), delimiter="\t") if manifest.exists() else []
    return [row for row in rows if row["kind"] in kinds]


MODELS = [row for row in listed({"weights", "darknet"}) if row["loads_in_opencv"] == "yes" and row["prototxt"] != "-"]


def assert_same_detections(ours, theirs, what):
    """Scores that are closer than the tolerance may come in either order, so rows are paired by likeness."""
    assert ours.shape == theirs.shape
    ours, theirs = ours[0, 0], theirs[0, 0]
    assert_close(ours[:, 2], theirs[:, 2], WHOLE_NET, f"the scores of {what}")
    nearest = abs(ours[None] - theirs[:, None]).max(axis=2).argmin(axis=1)
    np.testing.assert_allclose(ours[nearest], theirs, rtol=0, atol=1e-4, err_msg=what)


@pytest.mark.parametrize("model", MODELS, ids=lambda row: Path(row["path"]).stem)
def test_a_trained_model_gives_what_opencv_gives(model, corpus, cv2):
    files = str(corpus / model["path"]), str(corpus / model["prototxt"])
    ours = dnn.readNet(*files)
    outputs = ours.getUnconnectedOutLayersNames()
    _, channels, height, width = map(int, model["inputs"].split("=")[-1].split("x"))
    scale, mean = next((v for k, v in PIXELS.items() if k in Path(files[0]).name), (1 / 128, 127.5))
    sizes = [(width, height)]
    if not any(map(ours.getLayersCount, FIXED_SIZE)):
        sizes.append((width + 96, height + 64))

    for size in sizes:
        theirs = cv2.dnn.readNet(*files)
        assert ours.getLayerNames() == theirs.getLayerNames()
        assert outputs == theirs.getUnconnectedOutLayersNames()
        for photo in listed({"image"}):
            image = cv2.imread(str(corpus / photo["path"]), cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR)
            for module, net in (dnn, ours), (cv2.dnn, theirs):
                blob = module.blobFromImage(image, scale, size, [mean] * 3)
                net.setInput(blob.take(range(channels), axis=1, mode="wrap"))
            for name, actual, expected in zip(outputs, ours.forward(outputs), theirs.forward(outputs), strict=True):
                what = f"{name} for {photo['path']} at {size}"
                if ours.getLayer(name).type == "DetectionOutput":
                    assert_same_detections(actual, expected, what)
                else:
                    assert_close(actual, expected, WHOLE_NET, what)
