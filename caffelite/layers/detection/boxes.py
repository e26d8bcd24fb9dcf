"""Arithmetic on boxes."""

import numpy as np

from caffelite.engine import Array


def moved(corners: Array, deltas: Array, extra: float = 0) -> Array:
    """Boxes with their centres shifted by a share of their size, and that size scaled by an exponential.

    The four coordinates are on the first axis. A box's size is the difference of its corners, plus `extra`.
    """
    size = corners[2:] - corners[:2] + extra
    with np.errstate(over="ignore", invalid="ignore"):
        centre, half = corners[:2] + (deltas[:2] + 0.5) * size, np.exp(deltas[2:]) * size / 2
        return np.concatenate([centre - half, centre + half])


def overlaps(first: Array, second: Array, extra: float = 0) -> Array:
    """The intersection over union of each of the first boxes with each of the second, which are rows of corners.

    A box's size is the difference of its corners, plus `extra`. One that is inverted or not finite overlaps nothing.
    """
    ours, theirs = first.T[:, :, None], second.T[:, None]

    def area(start: Array, end: Array) -> Array:
        width, height = np.maximum(end - start + extra, 0)
        return np.asarray(width * height)

    with np.errstate(all="ignore"):
        common = area(np.maximum(ours[:2], theirs[:2]), np.minimum(ours[2:], theirs[2:]))
        return np.nan_to_num(common / (area(ours[:2], ours[2:]) + area(theirs[:2], theirs[2:]) - common))


def rounded(x: Array) -> Array:
    """As in C, where halves go away from zero."""
    return np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(np.float32)
