"""Each operator in every precision at every vector width, against one reference.

A row states its tolerance in f32. `caffelite.testing.Format` derives the others from it, and gives the reasons.
"""

from typing import NamedTuple

import numpy as np
import pytest

from caffelite.testing import DOT_PRODUCT, EXACT, Tolerance
from tests.layers import test_activations as activations
from tests.layers import test_arithmetic as arithmetic
from tests.layers import test_normalization as normalization
from tests.layers import test_vision as vision

FEW_ROUNDINGS = Tolerance(absolute=1e-6)
"""ReLU rounds once at most, and Softmax gives values below 1."""
FUNCTION = Tolerance(absolute=1e-5)
"""A polynomial, a root or a short sum, with results of up to about 10."""
POSITIVE_SUM = Tolerance(relative=1e-4)
"""Where no terms cancel, each element is held to its own size. Where they do, DOT_PRODUCT applies."""

IMAGE, DEEP = (2, 19, 5, 7), (1, 32, 12, 12)


class Row(NamedTuple):
    suite: type
    """The layer's own tests, which have its type and reference."""
    settings: str
    tolerance: Tolerance
    shape: tuple = IMAGE
    parameters: tuple = ()
    least: float = -3
    """The bottom and the parameters are uniform from here to 3."""


def convolution(shape, outputs, size, more="", *, groups=1, least=-3):
    settings = f"num_output: {outputs} kernel_size: {size} group: {groups} {more}"
    parameters = (outputs, shape[1] // groups, size, size), (outputs,)
    return Row(vision.TestConvolution, settings, DOT_PRODUCT if least < 0 else POSITIVE_SUM, shape, parameters, least)


ROWS = {
    "linear": Row(activations.TestPower, "scale: 0.7 shift: -0.3", FUNCTION),
    "square": Row(activations.TestPower, "power: 2", FUNCTION),
    "square root": Row(activations.TestPower, "power: 0.5", FUNCTION, least=0),
    "absolute": Row(activations.TestAbsVal, "", EXACT),
    "logistic": Row(activations.TestSigmoid, "", FUNCTION),
    "tanh": Row(activations.TestTanH, "", FUNCTION),
    "ReLU": Row(activations.TestReLU, "", FEW_ROUNDINGS),
    "bounded ReLU": Row(activations.TestClip, "min: 0 max: 2", FEW_ROUNDINGS),
    "leaky ReLU": Row(activations.TestReLU, "negative_slope: 0.1", FEW_ROUNDINGS),
    "soft ReLU": Row(activations.TestBNLL, "", FUNCTION),
    "convolution, 1x1": convolution(IMAGE, 21, 1),
    "convolution, 3x3": convolution(DEEP, 32, 3, "pad: 1"),
    "convolution, 3x3, positive": convolution(DEEP, 32, 3, "pad: 1", least=0),
    "convolution, a photo": convolution((1, 3, 11, 9), 8, 5, "stride: 2 pad: 2"),
    "convolution, depthwise": convolution(IMAGE, 19, 3, "pad: 1", groups=19),
    "InnerProduct": Row(arithmetic.TestInnerProduct, "num_output: 21", DOT_PRODUCT, (3, 70), ((21, 70), (21,))),
    "max pooling": Row(vision.TestPooling, "pool: MAX kernel_size: 3 stride: 2 pad: 1", EXACT),
    "average pooling": Row(vision.TestPooling, "pool: AVE kernel_size: 3 stride: 2 pad: 1", FUNCTION),
    "LRN across channels": Row(normalization.TestLRN, "", FUNCTION),
    "LRN within a channel": Row(normalization.TestLRN, "norm_region: WITHIN_CHANNEL local_size: 3", FUNCTION),
    "BatchNorm": Row(normalization.TestBatchNorm, "use_global_stats: true", FUNCTION, IMAGE, ((19,), (19,), (1,)), 0.5),
    "Softmax": Row(normalization.TestSoftmax, "", FEW_ROUNDINGS, (3, 37)),
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_an_operator_matches_its_reference(row, check_layer):
    suite, random = row.suite(), np.random.default_rng(0)
    x, *parameters = (random.uniform(row.least, 3, shape) for shape in (row.shape, *row.parameters))
    definition = f'type: "{suite.type}"' + f" {suite.field} {{ {row.settings} }}" * bool(row.settings)
    check_layer(definition, [x], suite.reference, row.tolerance, parameters=parameters)
