"""Comparing arrays within a tolerance that has a name and a reason."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_PLACES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An element may be off by `absolute` + `relative` * its expected size + `of_peak` * the largest such size."""

    absolute: float = 0.0
    relative: float = 0.0
    of_peak: float = 0.0


EXACT = Tolerance()
"""Copies, selections and maxima, which round nothing."""
ELEMENTWISE = Tolerance(absolute=1e-6, relative=1e-6)
"""A few float32 roundings of values near 1."""
NORMALIZATION = Tolerance(absolute=1e-5, relative=1e-5)
"""A sum, followed by a root, a power or a logarithm."""
DOT_PRODUCT = Tolerance(of_peak=2e-5)
"""Long sums in any order. Terms cancel, so the error follows the size of the whole result and not of one element."""
WHOLE_NET = Tolerance(of_peak=1e-4)
"""A blob deep in a net, against another float32 implementation."""


def assert_close(actual: ArrayLike, expected: ArrayLike, tolerance: Tolerance, what: str = "the result") -> None:
    """Shapes must be equal. Whatever the tolerance, a NaN matches nothing and an infinity only itself."""
    __tracebackhide__ = True
    got, want = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != want.shape:
        raise AssertionError(f"{what} has shape {got.shape}, but {want.shape} is expected")
    size = np.where(np.isfinite(want), abs(want), 0)
    allowed = tolerance.absolute + tolerance.relative * size + tolerance.of_peak * size.max(initial=0)
    with np.errstate(invalid="ignore"):
        error = np.where(got == want, 0, abs(got - want))
        wrong = np.flatnonzero(~(np.isfinite(error) & (error <= allowed)))
        excess = np.ravel(error - allowed)
    if wrong.size:
        worst = wrong[np.argsort(excess[wrong])[::-1][:_PLACES_SHOWN]]
        lines = [f"{what} differs in {wrong.size} of {got.size} elements by more than {tolerance}. The worst:"]
        for flat in worst:
            place = [int(index) for index in np.unravel_index(flat, got.shape)]
            lines.append(f"  at {place}: {got.flat[flat]:.8g}, expected {want.flat[flat]:.8g}")
        raise AssertionError("\n".join(lines))
