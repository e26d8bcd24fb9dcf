"""Average precision, which is the area under a class's curve of precision over recall."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import DefinitionError, ShapeError, did_you_mean

Curve = NDArray[np.float64]


def _integral(precision: Curve, truths: int) -> float:
    return float(precision.sum() / truths)


def _max_integral(precision: Curve, truths: int) -> float:
    return _integral(_envelope(precision), truths)


def _eleven_point(precision: Curve, truths: int) -> float:
    hits_needed = np.maximum(np.ceil(np.arange(11) * truths / 10).astype(int), 1)
    reached = hits_needed[hits_needed <= len(precision)]
    return float(_envelope(precision)[reached - 1].sum() / 11)


def _envelope(precision: Curve) -> Curve:
    """Each precision raised to the best at that recall or a higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]


VERSIONS: dict[str, Callable[[Curve, int], float]] = {
    "Integral": _integral,
    "MaxIntegral": _max_integral,
    "11point": _eleven_point,
}
"""Each takes the precision at every true detection, best first, and the number of objects that there are to find."""


def check_version(version: str) -> None:
    if version not in VERSIONS:
        hint = did_you_mean(version, VERSIONS)
        raise DefinitionError(f'ap_version must be one of {", ".join(VERSIONS)}, not "{version}".{hint}')


def average_precision(scores: NDArray[Any], true: NDArray[np.bool_], truths: int, version: str) -> float:
    """For one class's detections, of which some are `true`. Equal scores keep their order."""
    ranks = np.flatnonzero(true[np.argsort(-scores, kind="stable")]) + 1
    precision = np.arange(1, len(ranks) + 1) / ranks
    return VERSIONS[version](precision, truths) if truths else 0.0


class Rankings:
    """Gathers a DetectionEvaluate layer's rows over the batches of a test, and scores each class from all of them."""

    def __init__(self, version: str = "Integral") -> None:
        check_version(version)
        self._version = version
        self.truths = Counter[int]()
        """How many objects each class has."""
        self._scores = defaultdict[int, bytearray](bytearray)  # five bytes in all for each detection
        self._true = defaultdict[int, bytearray](bytearray)

    def add(self, rows: NDArray[Any]) -> None:
        if rows.shape[-1:] != (5,):
            raise ShapeError(f"detections are scored from rows of 5 numbers, but the shape is {rows.shape}")
        image, label, score, true, false = rows.reshape(-1, 5).T
        is_count = image == -1
        for number, count in zip(label[is_count].tolist(), score[is_count].tolist(), strict=True):
            self.truths[int(number)] += int(count)
        judged = ~is_count & ((true != 0) | (false != 0))
        for number in np.unique(label[judged]).tolist():
            own = judged & (label == number)
            self._scores[int(number)] += score[own].astype(np.float32).tobytes()
            self._true[int(number)] += (true[own] != 0).tobytes()

    def by_class(self) -> dict[int, float]:
        """The average precision of each class. It is 0 for one that has no objects or no detections."""
        return {label: self._average_precision(label) for label in sorted(self.truths)}

    def mean(self) -> float:
        """The mAP. As in SSD, every class counts."""
        return sum(self.by_class().values()) / max(len(self.truths), 1)

    def _average_precision(self, label: int) -> float:
        scores, true = np.frombuffer(self._scores[label], np.float32), np.frombuffer(self._true[label], np.bool_)
        return average_precision(scores, true, self.truths[label], self._version)
