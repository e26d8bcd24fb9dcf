"""R-CNN's window files, and where a window with its context lands in a square crop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caffelite.data.lists import numbered_lines, parse_number
from caffelite.errors import CaffeError, DataError, blaming
from caffelite.files import StrPath, describe


class Window(NamedTuple):
    line: int
    image: str
    label: int
    overlap: float
    columns: tuple[int, int]  # the first and the last
    rows: tuple[int, int]


class Span(NamedTuple):
    """On one axis: a part of the image, the size that it takes in the crop, and the padding that comes before it."""

    source: slice
    size: int
    padding: int


class _Words:
    """A file's words, whatever lines they are on."""

    def __init__(self, path: StrPath) -> None:
        self._lines = numbered_lines(path)
        self._rest = ""
        self.line = 0

    def left(self) -> bool:
        if not self._rest:
            self.line, self._rest = next(self._lines, (self.line, ""))
        return bool(self._rest)

    def take(self, *, name: bool = False) -> str:
        """The next word. A name that starts a line takes all of it, spaces included."""
        whole = name and not self._rest
        if not self.left():
            raise DataError("the file ends in the middle of an image's windows")
        word, self._rest, *_ = (self._rest, "") if whole else (*self._rest.split(maxsplit=1), "")
        return word

    def integers(self, count: int) -> list[int]:
        return [int(parse_number(self.take(), integer=True)) for _ in range(count)]


def read_windows(path: StrPath) -> Iterator[Window]:
    """Per image: `# index`, its path, channels, height, width, a count, and so many `label overlap x1 y1 x2 y2`."""
    words = _Words(path)
    while words.left():
        try:
            yield from _windows_of_an_image(words)
        except CaffeError:
            with blaming(f"{describe(path)}, line {words.line}"):
                raise


def _windows_of_an_image(words: _Words) -> Iterator[Window]:
    if (mark := words.take()) != "#":
        raise DataError(f"an image starts with '# index', not '{mark}': is the count of windows before it right?")
    words.integers(1)
    image = words.take(name=True)
    for _ in range(words.integers(4)[-1]):
        (label,), overlap, (x1, y1, x2, y2) = words.integers(1), parse_number(words.take()), words.integers(4)
        if x2 < x1 or y2 < y1:
            raise DataError(f"the window from ({x1}, {y1}) to ({x2}, {y2}) is empty")
        yield Window(words.line, image, label, float(np.float32(overlap)), (x1, x2), (y1, y2))


def spans(window: Window, shape: tuple[int, ...], crop: int, pad: int, *, square: bool, mirror: bool) -> list[Span]:
    """For the rows and the columns of an image of this shape. The arithmetic is float32, as Caffe's is."""
    axes, result = (window.rows, window.columns), []
    halves = [np.float32(last - first + 1) / 2 for first, last in axes]
    for (first, last), half, length, flipped in zip(axes, halves, shape[1:], (False, mirror), strict=True):
        low, high = first, last
        if pad or square:
            reach = (max(halves) if square else half) * (np.float32(crop) / (crop - 2 * pad))
            low, high = _round(first + half - reach), _round(first + half + reach)
        start, stop = max(low, 0), min(high + 1, length)
        zoom = np.float32(crop) / (high - low + 1)
        padding = _round((high + 1 - stop if flipped else start - low) * zoom)
        if (size := min(_round((stop - start) * zoom), crop - padding)) < 1:
            raise DataError(f"the window lies outside {window.image}, which has shape {shape}")
        result.append(Span(slice(start, stop), size, padding))
    return result


def _round(x: np.float32) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(abs(float(x)) + 0.5, x))
