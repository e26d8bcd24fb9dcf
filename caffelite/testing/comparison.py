"""Comparing arrays within a tolerance that has a name and a reason."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_PLACES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """An element may be off by `absolute` + `relative` * its expected size + `of_peak` * the largest such size."""

    absolute: float = 0.0
    relative: float = 0.0
    of_peak: float = 0.0
    mismatches: float = 0.0
    """The fraction of the elements that may be off by more, as long as they are finite."""

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.3g}" for name, value in vars(self).items() if value) or "none"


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


@dataclass(frozen=True)
class Difference:
    """How far an array is from the expected one."""

    largest: float
    """The largest error, as a share of the largest expected size."""
    rms: float
    """The root mean square of the errors, as a share of that of the expected values."""
    wrong: int
    """How many elements are beyond the tolerance."""
    complaint: str
    """Empty if the array passes. Otherwise the rest of a sentence about it, with the count and the worst places."""
    cosine: float = np.nan
    """The cosine of the angle between the two as vectors. It is 1 for arrays that differ only by a positive factor."""
    counterpart: str = ""
    """Between two models: the name of the expected array."""


def difference(
    actual: ArrayLike, expected: ArrayLike, tolerance: Tolerance, *, valid: Any = ..., infinities: bool = False
) -> Difference:
    """Compare the elements that `valid` picks: any NumPy index, such as `np.s_[..., 1:-1, 1:-1]` or a mask.

    No tolerance excuses a value that is not finite. With `infinities`, an infinity passes where the same is expected.
    """
    got, want = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != want.shape:
        return Difference(np.inf, np.inf, got.size, f"has shape {got.shape}, but {want.shape} is expected")
    counted = np.zeros(got.shape, bool)
    counted[valid] = True
    if got.size and not counted.any():
        raise ValueError(f"the valid region holds no element of an array of shape {got.shape}")
    x, y = got[counted], want[counted]
    size = np.where(np.isfinite(y), abs(y), 0)
    peak = size.max(initial=0)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where((x == y) & infinities, 0, abs(x - y))
        excess = error - (tolerance.absolute + tolerance.relative * size + tolerance.of_peak * peak)
        wrong = np.flatnonzero(~np.isfinite(error) | (excess > 0))
        shares = error.max(initial=0) / (peak or 1), np.linalg.norm(error) / (np.linalg.norm(size) or 1)
    lines = []
    if wrong.size > tolerance.mismatches * x.size or not np.isfinite(error).all():
        lines.append(f"differs in {wrong.size} of {x.size} elements (tolerance: {tolerance}). The worst:")
        worst = wrong[np.argsort(excess[wrong])[::-1][:_PLACES_SHOWN]]
        for n, flat in zip(worst, np.flatnonzero(counted)[worst], strict=True):
            place = [int(index) for index in np.unravel_index(flat, got.shape)]
            lines.append(f"  at {place}: {x[n]:.10g}, expected {y[n]:.10g}")
    return Difference(float(shares[0]), float(shares[1]), wrong.size, "\n".join(lines), _cosine(x, y))


def _cosine(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    """Equal infinities are left out. Zeros are like zeros, and unlike anything else."""
    kept = ~(np.isinf(x) & (x == y))
    x, y = x[kept], y[kept]
    if not (x.any() and y.any()):
        return float(x.any() == y.any())
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.clip(np.sum(x * y) / (np.linalg.norm(x) * np.linalg.norm(y)), -1, 1))


def assert_close(
    actual: ArrayLike,
    expected: ArrayLike,
    tolerance: Tolerance,
    what: str = "the result",
    *,
    valid: Any = ...,
    infinities: bool = False,
) -> None:
    """Raise AssertionError unless the shapes are equal and the elements close, as `difference` judges them."""
    __tracebackhide__ = True
    if complaint := difference(actual, expected, tolerance, valid=valid, infinities=infinities).complaint:
        raise AssertionError(f"{what} {complaint}")
