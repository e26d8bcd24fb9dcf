"""For authors of layers: tolerances, comparison of arrays, and a gradient checker."""

from caffelite.testing.comparison import (
    DOT_PRODUCT,
    ELEMENTWISE,
    EXACT,
    NORMALIZATION,
    WHOLE_NET,
    Tolerance,
    assert_close,
)
from caffelite.testing.gradients import check_gradients

__all__ = [
    "DOT_PRODUCT", "ELEMENTWISE", "EXACT", "NORMALIZATION", "WHOLE_NET", "Tolerance", "assert_close", "check_gradients",
]  # fmt: skip
