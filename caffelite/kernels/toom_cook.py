"""Winograd's minimal filtering algorithms F(m, r), generated from interpolation points.

m outputs of a filter with r taps take m + r - 1 products: outputs = At ((G filter) * (Bt inputs)).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Vec, fma

_PAIRS = {4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 2.0, 0.5), 10: (0.75, 4 / 3, 0.375, 8 / 3)}
"""By the number of products: besides 0 and infinity, the points are these and their negatives.

Opposite points share half their arithmetic, and points that are balanced about 1 lose the fewest digits.
"""
_MOST_GAIN = 7
"""Beyond this error gain, as in F(6x6, 3x3), even ordinary inputs lose two decimal digits."""


class Filtering(NamedTuple):
    outputs: int
    taps: int

    @staticmethod
    @cache
    def choices(height: int, width: int) -> Sequence[tuple[Filtering, Filtering]]:
        """For a kernel of this size. The errors of its two axes multiply."""
        down, across = (
            [Filtering(size - taps + 1, taps) for size in _PAIRS if size > taps] if taps > 1 else [Filtering(1, 1)]
            for taps in (height, width)
        )
        pairs = ((a, b) for a, b in itertools.product(down, across) if a == b or height != width)
        return [(a, b) for a, b in pairs if a.error_gain * b.error_gain <= _MOST_GAIN]

    @property
    def size(self) -> int:
        """The number of inputs, and of products."""
        return self.outputs + self.taps - 1

    @property
    def _points(self) -> list[float]:
        return [0.0, *(sign * point for point in _PAIRS[self.size] for sign in (1, -1))]

    @property
    def error_gain(self) -> float:
        """How much the least accurate output's rounding error is magnified, for a filter of like taps."""
        return _error_gain(self)

    def filter_matrix(self) -> NDArray[np.float64]:
        """G."""
        if self.size == 1:
            return np.ones((1, 1))
        points = self._points
        rows = [p ** np.arange(self.taps) / np.prod([p - q for q in points if q != p]) for p in points]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def transform_filter(self, taps: Sequence[Vec]) -> list[Vec]:
        """G taps. The rows of opposite points differ only in the signs of their odd terms."""
        if self.size == 1:
            return list(taps)
        matrix = self.filter_matrix().tolist()
        results = [taps[0] * matrix[0][0]]
        for row in matrix[1:-1:2]:
            terms = list(zip(row, taps, strict=True))
            even, (lead, odd) = _combination(terms[::2]), _factored(terms[1::2])
            results += [_combination([(1.0, even), (sign * lead, odd)]) for sign in (1, -1)]
        return [*results, taps[-1]]

    def transform_sums(self, sums: Sequence[Vec]) -> list[Vec]:
        """Gt sums: from the gradient of a transformed filter to that of its taps."""
        return [_combination(list(zip(column.tolist(), sums, strict=True))) for column in self.filter_matrix().T]

    def transform_inputs(self, inputs: Sequence[Vec]) -> list[Vec]:
        """Bt inputs. A row of Bt holds the coefficients of the polynomial that is zero at all the other points."""
        results = []
        for point in [*self._points, np.inf]:
            row = np.atleast_1d(np.poly([other for other in self._points if other != point]))[::-1]
            terms = [(float(c), x) for c, x in zip(row, inputs, strict=False)][::-1]
            same, opposite = _factored(terms[::2]), _factored(terms[1::2])  # what the rows of p and -p share
            results.append(_combination([same, opposite]))
        return results

    def transform_gradients(self, gradients: Sequence[Vec]) -> list[Vec]:
        """A gradients: the polynomial with these coefficients, at each point."""
        results = [gradients[0]]
        for point in _PAIRS[self.size]:
            terms = [(point**i, x) for i, x in enumerate(gradients)]
            even, (lead, odd) = _combination(terms[::2]), _factored(terms[1::2])
            results += [_combination([(1.0, even), (sign * lead, odd)]) for sign in (1, -1)]
        return [*results, gradients[-1]]

    def transform_products(self, products: Sequence[Vec]) -> list[Vec]:
        """At products. Row i of At holds the points to the power of i."""
        pairs = list(zip(_PAIRS[self.size], products[1:-1:2], products[2:-1:2], strict=True))
        results = []
        for i in range(self.outputs):
            terms = [(p**i, plus - minus if i % 2 else plus + minus) for p, plus, minus in pairs]
            ends = [(float(i == 0), products[0]), (float(i == self.outputs - 1), products[-1])]
            results.append(_combination(ends + terms))
        return results


@cache
def _error_gain(filtering: Filtering) -> float:
    if filtering.size == 1:
        return 1.0
    points = filtering._points
    filters = np.linalg.norm(filtering.filter_matrix(), axis=1)
    inputs = [np.linalg.norm(np.poly([other for other in points if other != point])) for point in [*points, np.inf]]
    outputs = np.vander(points, filtering.outputs, increasing=True).T
    outputs = np.column_stack([outputs, np.eye(filtering.outputs)[-1]])
    return float(np.linalg.norm(outputs * filters * inputs, axis=1).max() / filtering.taps)


Term = tuple[float, Vec]


def _factored(terms: Sequence[Term]) -> Term:
    """The sum of the terms, with the first coefficient taken out."""
    lead = next((c for c, _ in terms if abs(c) > 1e-9), 0.0)
    return (lead, _combination([(round(c / lead, 12), x) for c, x in terms])) if lead else (0.0, Vec.of(0.0))


def _combination(terms: Sequence[Term]) -> Vec:
    (c, x), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = x if c == 1 else x * c
    for c, x in rest:
        total = total + x if c == 1 else total - x if c == -1 else fma(x, c, total)
    return total
