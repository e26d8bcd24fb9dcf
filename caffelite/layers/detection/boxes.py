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


def rounded(x: Array) -> Array:
    """As in C, where halves go away from zero."""
    return np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(np.float32)
