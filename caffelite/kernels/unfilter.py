"""Undoing PNG's filters, each of which stores a byte as its difference from a guess that its neighbours give."""

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Int, Var, loop, when
from caffelite.jit.byte_view import ByteView
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to


def _paeth(left: Int, above: Int, corner: Int) -> Int:
    """Whichever is nearest to left + above - corner, in the form that has the shortest chain of operations."""
    low, high = (left < above).select(left, above), (left < above).select(above, left)
    threshold = 3 * corner - above - left
    return (threshold <= low).select(high, (high <= threshold).select(low, corner))


FILTERS = (
    lambda left, above, corner: 0,
    lambda left, above, corner: left,
    lambda left, above, corner: above,
    lambda left, above, corner: (left + above) // 2,
    _paeth,
)
"""The guesses, by their numbers in a file."""


def unfilter(rows: NDArray[np.uint8], order: tuple[int, ...]) -> NDArray[np.uint8]:
    """Planes from rows that each have a filter's number and then pixels. Plane n is byte `order[n]` of each pixel."""
    height, width = len(rows), (rows.shape[1] - 1) // len(order)
    planes, zeros = np.empty((len(order), height, width), np.uint8), np.zeros(width, np.uint8)
    call_alone(_unfilter, (order,), rows.ctypes.data, zeros.ctypes.data, planes.ctypes.data, height, width)
    return planes


def _unfilter(order: tuple[int, ...], rows: Int, zeros: Int, planes: Int, height: Int, width: Int) -> None:
    """Each byte waits for the one on its left, so the channels go side by side."""
    for y in loop(height):
        row = ByteView(pointer_to(rows)).at(y * (1 + width * len(order)))
        starts = [planes + (height * plane + y) * width for plane in range(len(order))]
        results = [ByteView(pointer_to(start)) for start in starts]
        uppers = [ByteView(pointer_to((Int.of(y) > 0).select(start - width, zeros))) for start in starts]
        for number, guess in enumerate(FILTERS):
            with when(row[0].equals(number)):
                lefts, corners = ([Var(Int.of(0)) for _ in order] for _ in range(2))
                for x in loop(width):
                    for byte, result, upper, left, corner in zip(order, results, uppers, lefts, corners, strict=True):
                        above = upper[x]
                        left.value = (row[1 + x * len(order) + byte] + guess(left.value, above, corner.value)) & 0xFF
                        result[x], corner.value = left.value, above
