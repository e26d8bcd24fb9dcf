"""What the scorers of the three kinds of net have in common."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from caffelite.engine import Array
from caffelite.text import printable
from caffelite.tools.evaluation.confusion import Confusion
from caffelite.tools.sheets import Tile

_CHARACTER = 7  # pixels, about
_GAP = 2

Facts = dict[str, Any]
"""Plain values by name, as JSON holds them."""


class Batch(NamedTuple):
    first: int
    """How many examples came before it."""
    names: Sequence[str]
    """Those of its examples. In the last batch, the blobs go on with examples that have been seen already."""
    predictions: Array
    labels: Array
    picture: Callable[[int, int], Image.Image]
    """From an example's number in the batch and a size in pixels, what the net saw of it."""


class Mistake(NamedTuple):
    facts: Facts
    tile: Tile

    @classmethod
    def of(cls, facts: Facts, picture: Image.Image, *lines: str) -> "Mistake":
        """The caption has these lines, and then the end of the example's name, which tells more than its start."""
        name, room = facts["example"], picture.width // _CHARACTER
        name = name if len(name) <= room else "..." + name[len(name) - max(room - 3, 8) :]
        return cls(facts, Tile(picture, "\n".join(map(printable, [*lines, name]))))


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    pair = Image.new("RGB", (left.width + _GAP + right.width, left.height), "white")
    pair.paste(left)
    pair.paste(right, (left.width + _GAP, 0))
    return pair


class Scorer(ABC):
    """Is shown each batch, and keeps only counts and the worst mistakes."""

    kind: ClassVar[str]

    def __init__(self, names: Mapping[int, str], most_mistakes: int) -> None:
        self.names = names
        self.confusion = Confusion()
        self._most_mistakes = most_mistakes
        self._worst: list[tuple[float, int, Mistake]] = []  # a heap, with the mildest first

    @abstractmethod
    def add(self, batch: Batch) -> None: ...

    @abstractmethod
    def summary(self) -> Facts:
        """The scores of the whole test."""

    @abstractmethod
    def by_class(self) -> dict[int, Facts]: ...

    def name(self, label: int) -> str:
        return self.names.get(label, str(label))

    def note_mistake(self, severity: float, example: int, describe: Callable[[], Mistake]) -> None:
        """Only a mistake that is among the worst so far is described. Of equal ones, the earlier example's stays."""
        if len(self._worst) < self._most_mistakes:
            heapq.heappush(self._worst, (severity, -example, describe()))
        elif self._worst and severity > self._worst[0][0]:
            heapq.heapreplace(self._worst, (severity, -example, describe()))

    def worst_mistakes(self) -> list[Mistake]:
        return [mistake for *_, mistake in sorted(self._worst, reverse=True)]
