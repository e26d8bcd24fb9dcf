"""What Caffe accepts in silence, although it cannot be what was meant."""

import numpy as np
import pytest

from caffelite.errors import CaffeWarning
from tests.layers.harness import Alone

SCORES, LABELS = np.eye(2), np.zeros(2)


@pytest.mark.parametrize(
    ("definition", "bottoms", "message"),
    [
        ('"Accuracy" loss_param { ignore_label: 1 }', [SCORES, LABELS], "its loss_param.*go into accuracy_param"),
        ('"EuclideanLoss" loss_param { normalize: true }', [SCORES, SCORES], "ignores its loss_param"),
        ('"Power" transform_param { scale: 2 }', [SCORES], "ignores its transform_param"),
        ('"Eltwise" eltwise_param { operation: MAX coeff: [1, -1] }', [SCORES, SCORES], "ignores its coeff"),
        ('"SigmoidCrossEntropyLoss"', [SCORES, 255 * SCORES], r"targets outside 0\.\.1"),
    ],
)
def test_it_runs_with_a_warning(definition, bottoms, message):
    with pytest.warns(CaffeWarning, match=message):
        (top,) = Alone(f"type: {definition}", bottoms).forward()
    assert np.isfinite(top).all()
