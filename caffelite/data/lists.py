"""Text files that list images and their labels."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from caffelite.encoding import to_native
from caffelite.errors import DataError, FormatError, blaming, warn
from caffelite.files import StrPath, describe
from caffelite.text import read_lines

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_PAIRS = [re.compile(pair) for pair in (r"(\S+)\s+(\S+)", r"(.+?\.[A-Za-z]\w*)\s+(.+)")]
_LARGEST_FLOAT = 3.4e38


class ListedImage(NamedTuple):
    line: int
    name: str
    labels: tuple[float, ...]


class ListedPair(NamedTuple):
    line: int
    image: str
    mask: str | int
    """The name of a file, or the class of every pixel."""


def numbered_lines(path: StrPath, errors: str = sys.getfilesystemencodeerrors()) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped. By default, bytes that are not UTF-8 pass, as in file names."""
    for number, line in enumerate(read_lines(path, errors), 1):
        if "\0" in line:
            raise FormatError(f"{describe(path)} is not UTF-8 text: it is binary, or was saved as UTF-16")
        if line:
            yield number, line


def parse_number(word: str, *, integer: bool = False) -> float:
    if not _NUMBER.fullmatch(word) or abs(number := float(word)) > _LARGEST_FLOAT:
        raise DataError(f"'{word}' is not a number")
    if integer and not (number.is_integer() and -(2**31) <= number < 2**31):
        raise DataError(f"'{word}' is not a 32-bit integer")
    return int(number) if integer else number


def read_image_list(path: StrPath, label_count: int = 1, *, integers: bool = False) -> list[ListedImage]:
    """Lines of a file name, which may hold spaces, and `label_count` numbers. With no labels at all, they are 0."""
    images: list[ListedImage] = []
    bare = []
    for number, line in numbered_lines(path):
        name, *words = [line] if _SUFFIX.search(line) else line.rsplit(maxsplit=label_count)
        try:
            if words and len(words) != label_count:
                raise DataError(f"there are {len(words)} labels, not {label_count}")
            labels = tuple([parse_number(word, integer=integers) for word in words])
        except DataError:
            with blaming(f"{describe(path)}, line {number}: bad label in '{line}'"):
                raise
        images.append(ListedImage(number, name, labels or (0,) * label_count))
        if not words:
            bare.append(images[-1])
    if not images:
        raise DataError(f"{describe(path)} lists no images")
    if len(bare) == len(images):
        warn(f"{describe(path)} has no labels, so every label is 0")
    elif bare:
        raise DataError(f"{describe(path)}, line {bare[0].line}: '{bare[0].name}' has no label, but other lines do")
    return images


def read_pair_list(path: StrPath, every_class: int | None = None) -> list[ListedPair]:
    """Lines of an image's name and its mask's. `every_class` stands in for all masks, which need not be named then."""
    if pairs := [parse_pair(path, number, line, every_class) for number, line in numbered_lines(path)]:
        return pairs
    raise DataError(f"{describe(path)} lists no images")


def parse_pair(path: StrPath, number: int, line: str, every_class: int | None = None) -> ListedPair:
    """One line of such a list. If names hold spaces, the image's ends with the first extension before a space."""
    if every_class is not None:
        return ListedPair(number, (split_pair(line) or [line])[0], every_class)
    if not (names := _two_names(line)):
        raise DataError(f"{describe(path)}, line {number}: '{line}' is not the names of an image and its mask")
    return ListedPair(number, *names)


def lists_pairs(path: StrPath, root: str) -> bool:
    """Whether the first line names two files, and not a file and its label, or a file with a space in its name."""
    _, line = next(numbered_lines(path), (0, ""))
    names = _two_names(line)
    return bool(names and all(map(_SUFFIX.search, names))) and not os.path.exists(to_native(root + line))  # noqa: PTH110


def split_pair(line: str) -> tuple[str, str] | None:
    """The name of an image on a line, and the annotation or label after it, if there is one."""
    names = _two_names(line)
    return names if names and _SUFFIX.search(names[0]) else None


def _two_names(line: str) -> tuple[str, str] | None:
    found = next(filter(None, (pair.fullmatch(line) for pair in _PAIRS)), None)
    return (found[1], found[2]) if found else None
