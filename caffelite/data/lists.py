"""Text files that list images and their labels."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from caffelite.errors import DataError, FormatError, blaming, warn
from caffelite.files import StrPath, describe
from caffelite.text import read_lines

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_LARGEST_FLOAT = 3.4e38


class ListedImage(NamedTuple):
    line: int
    name: str
    labels: tuple[float, ...]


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
