"""Whenever OpenCV 4 runs a net, dnn gives its outputs under its names. CAFFELITE_SLOPPY_NETS says how many to try."""

import os

import numpy as np
import pytest

from caffelite import dnn
from caffelite.testing import WHOLE_NET, assert_close
from tests.dnn.sloppy import SloppyNet

NETS, AT_A_TIME = int(os.environ.get("CAFFELITE_SLOPPY_NETS", 100)), 20


def compared(net, cv2):
    """Whether OpenCV runs the net. Ours is built once, and serves two sizes of batch."""
    files = [np.frombuffer(content, np.uint8) for content in (net.text.encode(), net.weights)]
    ours, runs = dnn.readNetFromCaffe(*files), False
    for batch in net.shape[0], 2 * net.shape[0]:
        x = net.rng.normal(size=(batch, *net.shape[1:])).astype(np.float32)
        theirs = cv2.dnn.readNetFromCaffe(*files)
        theirs.enableFusion(False)
        theirs.setInput(x)
        try:
            expected, runs = theirs.forward(), True
        except cv2.error:
            continue
        ours.setInput(x)
        assert_close(ours.forward(), expected, WHOLE_NET, net.text)
        for method in "getLayerNames", "getLayerTypes", "getUnconnectedOutLayersNames":
            assert getattr(ours, method)() == getattr(theirs, method)(), net.text
    return runs


@pytest.mark.parametrize("first", range(0, NETS, AT_A_TIME))
def test_sloppy_nets_give_what_opencv_gives(first, cv2):
    assert sum(compared(SloppyNet(seed), cv2) for seed in range(first, first + AT_A_TIME)) > AT_A_TIME / 2
