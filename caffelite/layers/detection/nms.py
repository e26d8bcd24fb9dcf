"""Greedy non-maximum suppression."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.jit import Bits, Int, Lanes, Var, Vec, View, Words, lane_count, loop, maximum, minimum, when
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to

Indices = NDArray[np.int64]

_SLACK = 64  # floats beyond the last kept box, so that whole vectors can be read


def suppress(
    boxes: ArrayLike,
    scores: ArrayLike,
    overlap: float,
    *,
    above: float = -np.inf,
    top_k: int = -1,
    limit: int = -1,
    eta: float = 1.0,
    inclusive: bool = False,
) -> tuple[Indices, Indices]:
    """The classes and the numbers of the boxes that survive, by falling score. Ties go by class, then by number.

    `scores` is (boxes,) or (classes, boxes). `boxes` is (boxes, 4) or (classes, boxes, 4), as x1, y1, x2, y2.
    A class's candidates are its best `top_k` with scores `above` the given one. One survives unless its intersection
    over union with a better survivor of its class exceeds `overlap`, which each survivor multiplies by `eta` while it
    is over 0.5. At most `limit` survive in all; a negative count is no limit. `inclusive` widths are x2 - x1 + 1.
    """
    scores = np.ascontiguousarray(np.atleast_2d(scores), np.float32)
    classes, count = scores.shape
    corners = np.broadcast_to(np.ascontiguousarray(boxes, np.float32), (classes, count, 4))
    order = _best_first(scores.ravel(), above)
    top_k, limit = (len(order) if n < 0 else min(n, len(order)) for n in (top_k, limit))
    counts = np.zeros(1 + classes, np.int64)
    settings = np.array([inclusive, min(eta, 1), *[overlap] * classes], np.float32)
    kept = np.full((6, limit + _SLACK), -1, np.float32)
    addresses = (array.ctypes.data for array in (corners, order, counts, settings, kept))
    call_alone(_suppress, (), *addresses, corners.strides[0] // 4, count, len(order), top_k, limit)
    return np.divmod(order[: counts[0]], count)


def _best_first(scores: NDArray[np.float32], above: float) -> Indices:
    """A stable argsort, but several times as fast: a plain sort of words that hold a score's rank and its place."""
    places = np.flatnonzero(scores > np.float32(above))
    bits = (0 - scores[places]).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | places
    keys.sort()
    return keys & 0xFFFFFFFF


def _suppress(
    boxes: Int, order: Int, counts: Int, settings: Int, kept: Int,
    class_stride: Int, count: Int, candidates: Int, top_k: Int, limit: Int,
) -> None:  # fmt: skip
    """Moves the survivors to the front of `order`. `counts` gets their number, then the candidates of each class."""
    corners = View(pointer_to(boxes), (candidates, count, 4), (class_stride, 4, 1))
    places, seen = Words(pointer_to(order)), Words(pointer_to(counts)).at(1)
    numbers = View(pointer_to(settings), (2,), (1,))
    extra, eta, thresholds = numbers[0].splat(), numbers[1].splat(), numbers.shifted(2)
    survivors = View(pointer_to(kept), (6, limit), (limit + _SLACK, 1))  # corners, area and class
    total = Var(Int.of(0))
    for rank in loop(candidates):
        place = places[rank]
        label = place // count
        with when((total.value < limit) & (seen[label] < top_k)):
            seen[label] = seen[label] + 1
            x1, y1, x2, y2 = (corners[label, place % count, n].splat() for n in range(4))
            area, own_class = (x2 - x1 + extra) * (y2 - y1 + extra), Bits.of(label).to_float()
            threshold, beaten = thresholds[label].splat(), Var(Vec.of(0.0))
            for start in loop(0, total.value, lane_count()):
                left, top, right, bottom, size, their_class = (survivors[n].load(Lanes(start)) for n in range(6))
                width, height = minimum(x2, right) - maximum(x1, left), minimum(y2, bottom) - maximum(y1, top)
                shared = maximum(width + extra, 0) * maximum(height + extra, 0)
                too_close = (shared / (area + size - shared) > threshold) & their_class.equals(own_class)
                beaten.value = too_close.select(1, beaten.value)
            with when(~(beaten.value > 0).any()):
                for n, value in enumerate([x1, y1, x2, y2, area, own_class]):
                    survivors[n].store(Lanes(total.value, 1), value)
                thresholds.store(Lanes(label, 1), (threshold > 0.5).select(threshold * eta, threshold))
                places[total.value] = place
                total.value = total.value + 1
    Words(pointer_to(counts))[0] = total.value
