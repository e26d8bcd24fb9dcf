"""Whole nets against values that scripts/record_golden.py took from BVLC Caffe 1.0."""

from pathlib import Path

import numpy as np
import pytest

from caffelite import TEST, TRAIN, Net
from caffelite.testing import WHOLE_NET, assert_close

NETS = sorted(Path(__file__).parent.glob("*.prototxt"))


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("definition", NETS, ids=lambda path: path.stem)
def test_every_blob_and_diff_is_as_in_caffe(definition, phase, target):
    net = Net(definition, TRAIN if phase == "train" else TEST)
    blobs = net.blobs | {f"{layer}:{n}": blob for layer in net.params for n, blob in enumerate(net.params[layer])}
    with np.load(definition.with_suffix(f".{phase}.npz")) as file:
        recorded = [(*key.split("/"), values) for key, values in file.items()]
    assert list(blobs) == [name for when, kind, name, _ in recorded if (when, kind) == ("found", "data")]

    for when, kind, name, values in recorded:
        if when == "given":
            getattr(blobs[name], kind)[...] = values
    net.forward()
    net.backward()
    for when, kind, name, values in recorded:
        if when == "found":
            assert_close(getattr(blobs[name], kind), values, WHOLE_NET, f"the {kind} of {name}")
