"""The distribution of a blob's values, in bounded memory, and the ranges that suit it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Range = tuple[float, float]
"""The least and the greatest value."""

_DROPPED_BITS = 18
"""A bin holds the floats that share a sign, an exponent and 5 bits of mantissa, so it is at most 3% wide."""
_BINS = 2 ** (32 - _DROPPED_BITS)
_CHUNK = 2**18  # values counted at once, which bounds the temporary arrays
_SHRINKINGS = 2 ** (-np.arange(49) / 8)
"""The fractions of the extremes that the search for the least error tries: from all of them down to 1/64."""


class Histogram:
    """The bins are logarithmic, so one pass over the data fills them, with no need to know the range beforehand."""

    def __init__(self) -> None:
        self.extremes: Range = (0.0, 0.0)
        """They are exact, and include zero, which padding needs. Once a value was NaN, so are they."""
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: NDArray[np.float32]) -> None:
        """Count the values of a flat array."""
        low, high = self.extremes
        self.extremes = float(values.min(initial=low)), float(values.max(initial=high))
        for start in range(0, values.size, _CHUNK):
            bins = values[start : start + _CHUNK].view(np.uint32) >> _DROPPED_BITS
            self._counts += np.bincount(bins, minlength=_BINS)

    def percentile(self, percent: float) -> Range:
        """The range that leaves out at most `100 - percent` per cent of the values at each end."""
        values, counts = self._bins(within=1)
        if not counts.size:
            return self.extremes
        spared = counts.sum() * (1 - percent / 100)
        low = values[np.argmax(counts.cumsum() > spared)]
        high = values[::-1][np.argmax(counts[::-1].cumsum() > spared)]
        return min(float(low), 0.0), max(float(high), 0.0)

    def least_error(self, grid: Callable[[Range], tuple[Range, float]]) -> Range:
        """The range with the least squared error. `grid` gives the bounds and the step that a range would get."""
        values, counts = self._bins(within=0.5)

        def error(candidate: Range) -> float:
            bounds, step = grid(candidate)
            saturation = values - values.clip(*bounds)
            rounding = np.minimum(np.abs(values), step / math.sqrt(12))  # a value near zero loses only itself
            return float(counts @ (saturation**2 + rounding**2))

        low, high = self.extremes
        return min(((low * share, high * share) for share in _SHRINKINGS.tolist()), key=error)

    def _bins(self, within: float) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """A value and the count of each bin that is not empty, in rising order.

        `within` says where the value lies in its bin: from 0, the edge nearer to zero, to 1, the other.
        """
        used = np.flatnonzero(self._counts).astype(np.uint32)
        values = ((used << _DROPPED_BITS) + int(within * (2**_DROPPED_BITS - 1))).view(np.float32)
        order = np.argsort(values)
        return values[order].astype(np.float64).clip(*self.extremes), self._counts[used][order]
