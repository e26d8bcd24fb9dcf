"""The five interpolations of `cv2.resize` along one axis: which old pixels make each new one, and with what weights."""

from collections.abc import Callable
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray

from caffelite.ir.sizes import ceil_div
from caffelite.kernels.resize import ONE, WORD

Floats = NDArray[np.floating]
Interpolation = Callable[[int, int], tuple[Floats, Floats]]
"""From the old and the new length to each new pixel's first tap, (new,), and its taps' weights, (taps, new).

Taps are neighbours. Those beyond an edge take the pixel at the edge.
"""


class Taps:
    """An interpolation as `kernels.resample` reads it. The weights are filled up with zeros to whole words of taps."""

    def __init__(self, first: Floats, weights: Floats) -> None:
        self.count, self.length = weights.shape
        self.padded_count = ceil_div(self.count, WORD) * WORD
        padded = np.zeros((self.padded_count, self.length), np.float32)
        padded[: self.count] = weights
        self._arrays = first.astype(np.int64), first.astype(np.int32), padded
        self.first_as_words, self.first_as_lanes, self.weights = (array.ctypes.data for array in self._arrays)


@lru_cache(2048)
def taps(interpolation: Interpolation, old: int, new: int) -> Taps:
    return Taps(*interpolation(old, new))


def nearest(old: int, new: int) -> tuple[Floats, Floats]:
    return np.floor(np.arange(new) * (1 / (new / old))), np.ones((1, new))


def linear(old: int, new: int) -> tuple[Floats, Floats]:
    before, fraction = _centres(old, new)
    return before, _rounded(np.array([1 - fraction, fraction]))


def cubic(old: int, new: int) -> tuple[Floats, Floats]:
    """Keys's cubic convolution, with a = -0.75."""
    before, fraction = _centres(old, new)
    x = abs(fraction - np.arange(-1, 3, dtype=np.float32)[:, np.newaxis])
    return before - 1, _rounded(np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (x - 1) * (x - 2) ** 2))


def lanczos(old: int, new: int) -> tuple[Floats, Floats]:
    before, fraction = _centres(old, new)
    x = fraction - np.arange(-3, 5, dtype=np.float32)[:, np.newaxis]
    weights = np.sinc(x) * np.sinc(x / 4)
    return before - 3, _rounded(weights / weights.sum(0))


def area(old: int, new: int) -> tuple[Floats, Floats]:
    """The mean of what a new pixel covers. OpenCV takes it only if neither side of the image grows."""
    step = old / new
    start = np.arange(new) * step
    first = np.floor(start)
    edges = first + np.arange(ceil(step) + 2)[:, np.newaxis]
    return first, np.diff(edges.clip(start, start + step), axis=0) / step


def growing_area(old: int, new: int) -> tuple[Floats, Floats]:
    """What OpenCV takes for `area` along both axes if a side grows: two taps, blended only across a pixel's edge."""
    first = np.floor(np.arange(new) * (1 / (new / old)))
    fraction = (np.arange(1, new + 1) - (first + 1) * (new / old)).astype(np.float32).clip(0) % 1
    return first, _rounded(np.array([1 - fraction, fraction]))


def _centres(old: int, new: int) -> tuple[Floats, Floats]:
    """The old pixel at or before each new one's centre, and the distance from it."""
    position = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    before = np.floor(position)
    return before, position - before


def _rounded(weights: Floats) -> Floats:
    return np.rint(weights * ONE) / ONE
