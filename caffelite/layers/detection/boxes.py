"""Arithmetic on boxes."""

import numpy as np

from caffelite.engine import Array
from caffelite.proto.caffe_pb2 import PriorBoxParameter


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
    with np.errstate(all="ignore"):
        return np.nan_to_num(iou(first.T[:, :, None], second.T[:, None], extra))


def decoded(code_type: int, priors: Array, deltas: Array, extra: float = 0) -> Array:
    """The boxes that SSD's offsets stand for, once multiplied by their variances. The axes are as in `moved`."""
    if code_type == PriorBoxParameter.CENTER_SIZE:
        return moved(priors, deltas, extra)
    if code_type == PriorBoxParameter.CORNER_SIZE:
        deltas = deltas * np.concatenate([priors[2:] - priors[:2] + extra] * 2)
    return priors + deltas


def encoded(code_type: int, priors: Array, boxes: Array) -> Array:
    """The deltas from which `decoded` makes these boxes."""
    size, shift = priors[2:] - priors[:2], boxes - priors
    if code_type == PriorBoxParameter.CENTER_SIZE:
        return np.concatenate([(shift[:2] + shift[2:]) / 2 / size, np.log((boxes[2:] - boxes[:2]) / size)])
    return shift / np.concatenate([size, size]) if code_type == PriorBoxParameter.CORNER_SIZE else shift


def iou(a: Array, b: Array, extra: float = 0) -> Array:
    """Intersection over union. The four coordinates are on the first axis, and the others broadcast."""

    def area(one: Array, other: Array) -> Array:
        """Of the intersection. It works in place, since fresh memory for large arrays takes longer than the sums."""
        width, height = np.minimum(one[2], other[2]), np.minimum(one[3], other[3])
        for axis, side in enumerate([width, height]):
            side -= np.maximum(one[axis], other[axis])
            side += extra
            side.clip(0, np.inf, out=side)
        width *= height
        return np.asarray(width)

    shared, union = area(a, b), area(a, a) + area(b, b)
    union -= shared
    shared /= union.clip(np.finfo(union.dtype).tiny, np.inf, out=union)
    return shared


def rounded(x: Array) -> Array:
    """As in C, where halves go away from zero."""
    return np.trunc(x + np.copysign(0.5, x.astype(np.float64))).astype(np.float32)
