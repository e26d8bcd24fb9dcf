"""From an image's interleaved bytes to planes of floats: reorder, subtract the mean and scale in one sweep."""

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Bits, Int, View, vectors
from caffelite.jit.direct import call_alone
from caffelite.jit.octets import Octets
from caffelite.jit.words import pointer_to

WORD = 4
"""The bytes that a lane gathers, and so the most channels that a pixel can have."""


def to_planes(x: NDArray[np.uint8], order: tuple[int, ...], terms: NDArray[np.float32], y: NDArray[np.float32]) -> None:
    """y[c, i] = (x[i, order[c]] - terms[0, c]) * terms[1, c], on the calling thread. All three are contiguous."""
    count = max(len(x) - WORD + 1, 0)  # the last pixels' words would reach beyond the image
    call_alone(_to_planes, (order,), x.ctypes.data, terms.ctypes.data, y.ctypes.data, count, len(x))
    y[:, count:] = ((x[count:, order] - terms[0]) * terms[1]).T


def _to_planes(order: tuple[int, ...], x: Int, terms: Int, y: Int, count: Int, length: Int) -> None:
    channels = len(order)
    numbers = View(pointer_to(terms), (2, channels), (channels, 1))
    planes = View(pointer_to(y), (channels, length), (length, 1))
    for lanes in vectors(0, count):
        pixels = Octets(pointer_to(x)).at(lanes.start * channels).gather(Bits.lane_numbers() * channels, lanes)
        for plane, byte in enumerate(order):
            value = ((pixels >> 8 * byte) & 255).to_float()
            planes[plane].store(lanes, (value - numbers[0, plane].splat()) * numbers[1, plane].splat())
