"""Finding the outputs that Winograd's rounding would swamp.

The algorithm rounds in proportion to the largest input of a whole patch. That is too much for an output whose own
window is far smaller, as on a black bar or beside an outlier, and a NaN or an overflow spoils the whole patch.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from caffelite.ir.window import Window
from caffelite.jit import Bits, Bool, Int, Var, Vec, across_lanes
from caffelite.kernels.patches import Filterings
from caffelite.kernels.toom_cook import Filtering

_HUGE = 1e30  # the transforms of larger numbers may overflow where a direct sum would not
_MOST_ERROR = 64
"""The limit on an algorithm's error gain times the ratio of a patch's magnitude to a window's.

It keeps an output's error under 1e-5 of the sum of its |weights| times the largest |input| in its window.
"""


def largest(*values: Vec) -> Vec:
    """The largest magnitude in each lane, or a NaN if there is one. Magnitudes are in the order of their bits."""
    return reduce(Bits.maximum, (abs(value).bits() for value in values)).reinterpret()


def bar_below(peak: Vec, share: float) -> Vec:
    """A share of the peak. If the peak is huge or not finite it is a NaN, which nothing reaches."""
    return (peak < _HUGE).select(peak * share, float("nan"))


class Peak:
    """The largest magnitude in any lane of the vectors that it has been shown."""

    def __init__(self) -> None:
        self._lanes = Var(Vec.of(0.0))

    def include(self, *values: Vec) -> None:
        self._lanes.value = largest(*values).bits().maximum(self._lanes.value.bits()).reinterpret()

    def bar(self, share: float) -> Vec:
        return bar_below(across_lanes(largest, self._lanes.value), share)

    def reaches(self, bar: Vec) -> Bool:
        return (self._lanes.value >= bar).any()


class _Neighbours(NamedTuple):
    """Outputs along one axis of a patch, and the pixels that lie in the windows of them all."""

    outputs: range
    shared: range


def _in_pairs(filtering: Filtering, window: Window) -> list[_Neighbours]:
    """Two outputs are judged together where they share a pixel, which takes a quarter of the registers."""
    whole = window.size // window.stride  # a folded window takes only a part of its last pixel
    step = min(whole, 2)
    groups = [range(first, min(first + step, filtering.outputs)) for first in range(0, filtering.outputs, step)]
    return [_Neighbours(outputs, range(outputs[-1], outputs[0] + whole)) for outputs in groups]


class PatchMagnitudes:
    """Watches a patch's pixels as they are transformed."""

    def __init__(self, filterings: Filterings, windows: Sequence[Window]) -> None:
        self._width = filterings[1].outputs
        self._share = filterings[0].error_gain * filterings[1].error_gain / _MOST_ERROR
        self._patch = Peak()
        self._blocks = {block: Peak() for block in product(*map(_in_pairs, filterings, windows))}

    def notice(self, y: int, row: Sequence[Vec]) -> None:
        self._patch.include(*row)
        for (down, across), peak in self._blocks.items():
            if y in down.shared:
                peak.include(*(row[x] for x in across.shared))

    def swamped(self) -> Int:
        """A bit for each output, in row-major order, that must be computed directly."""
        bar, word = self._patch.bar(self._share), Int.of(0)
        for (down, across), peak in self._blocks.items():
            bits = sum(1 << (y * self._width + x) for y, x in product(down.outputs, across.outputs))
            word += peak.reaches(bar).select(Int.of(0), Int.of(bits))
        return word
