"""Validation: tolerances, and checks of arrays, layers, gradients and whole nets. `fixtures` has those for pytest."""

from caffelite.testing.comparison import (
    DOT_PRODUCT,
    ELEMENTWISE,
    EXACT,
    NORMALIZATION,
    WHOLE_NET,
    Difference,
    Tolerance,
    assert_close,
    difference,
)
from caffelite.testing.gradients import check_gradients
from caffelite.testing.layers import FORMATS, Format, check_forward
from caffelite.testing.nets import compare, tolerance_for

__all__ = [
    "DOT_PRODUCT", "ELEMENTWISE", "EXACT", "FORMATS", "NORMALIZATION", "WHOLE_NET", "Difference", "Format", "Tolerance",
    "assert_close", "check_forward", "check_gradients", "compare", "difference", "tolerance_for",
]  # fmt: skip
