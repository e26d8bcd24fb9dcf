import numpy as np
import pytest

from caffelite import dnn
from caffelite.errors import ShapeError


@pytest.mark.parametrize("settings", [(0.3, 0.4), (0.0, 0.0), (0.5, 0.9, 0.9), (0.1, 0.3, 1, 20)])
@pytest.mark.parametrize("kind", [int, float])
def test_the_survivors_are_opencvs(settings, kind, cv2):
    random = np.random.default_rng(0)
    boxes = random.uniform([-9, -9, 5, 5], [60, 60, 40, 40], (300, 4)).astype(kind).tolist()
    scores, labels = random.random(300).round(1).tolist(), random.integers(3, size=300).tolist()
    ours, theirs = (module.NMSBoxes(boxes, scores, *settings) for module in (dnn, cv2.dnn))
    np.testing.assert_array_equal(ours, theirs, strict=True)
    boxes = np.abs(boxes).tolist()  # OpenCV moves classes apart by an amount that presumes this
    if len(settings) != 3:  # and has one shrinking threshold for all of them
        ours, theirs = (module.NMSBoxesBatched(boxes, scores, labels, *settings) for module in (dnn, cv2.dnn))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_overlap_at_the_threshold_survives_and_a_score_at_it_does_not():
    boxes = [(0, 0, 4, 4), (0, 0, 4, 2), (0, 0, 4, 3), (9, 9, 1, 1)]
    assert dnn.NMSBoxes(boxes, [0.9, 0.7, 0.8, 0.5], 0.5, 0.5).tolist() == [0, 1]


def test_no_survivor_is_an_empty_tuple():
    assert dnn.NMSBoxes([], [], 0.5, 0.4) == dnn.NMSBoxes([(0, 0, 1, 1)], [0.1], 0.5, 0.4) == ()


def test_every_box_needs_a_score():
    with pytest.raises(ShapeError, match=r"\(1, 4\) do not match 2 scores"):
        dnn.NMSBoxes([(0, 0, 1, 1)], [0.1, 0.2], 0, 0.4)
