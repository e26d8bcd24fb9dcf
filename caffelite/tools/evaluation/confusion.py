"""Counting what was taken for what."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class ClassCounts(NamedTuple):
    """One class's examples, pixels or objects. A share of none at all is None."""

    hits: int
    true: int
    predicted: int

    @property
    def precision(self) -> float | None:
        return share(self.hits, self.predicted)

    @property
    def recall(self) -> float | None:
        return share(self.hits, self.true)

    @property
    def f1(self) -> float | None:
        return share(2 * self.hits, self.true + self.predicted)

    @property
    def iou(self) -> float | None:
        return share(self.hits, self.true + self.predicted - self.hits)


class Confusion:
    """A confusion matrix that keeps only the cells that occur, since a net may have many thousands of classes."""

    def __init__(self) -> None:
        self.cells = Counter[tuple[int, int]]()
        """The count of each pair of a true and a predicted label."""

    def add(self, true: NDArray[Any], predicted: NDArray[Any]) -> None:
        pairs, counts = np.unique(true.astype(np.int64) << 32 | predicted.astype(np.int64), return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self.cells[divmod(pair, 1 << 32)] += count

    def by_class(self, labels: Iterable[int]) -> dict[int, ClassCounts]:
        true, predicted = Counter[int](), Counter[int]()
        for (row, column), count in self.cells.items():
            true[row] += count
            predicted[column] += count
        return {label: ClassCounts(self.cells[label, label], true[label], predicted[label]) for label in labels}

    def accuracy(self) -> float | None:
        return share(sum(count for (row, column), count in self.cells.items() if row == column), self.cells.total())

    def most_confused(self, limit: int) -> list[int]:
        """All labels that occur, or if they are too many, those of the most frequent mistakes. They are in order."""
        chosen: dict[int, None] = {}
        for pair in sorted(self.cells, key=lambda pair: (pair[0] == pair[1], -self.cells[pair], pair)):
            chosen |= dict.fromkeys(pair)
        return sorted(list(chosen)[:limit])


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of those that are defined."""
    defined = [value for value in values if value is not None]
    return share(sum(defined), len(defined))
