"""The names of a database's classes."""

from collections.abc import Mapping
from pathlib import Path

from caffelite.files import StrPath
from caffelite.text import read_lines

LABEL_MAP = "labels.txt"  # in a database's folder, where both libraries ignore it


def read_labels(path: StrPath) -> list[str]:
    """A class name from each line that is not blank."""
    return [line for line in read_lines(path) if line]


def class_names(database: StrPath) -> Mapping[int, str]:
    """The name of each label, if the database was made from named classes."""
    path = Path(database, LABEL_MAP)
    return dict(enumerate(read_labels(path))) if path.exists() else {}


def disagreement(first: StrPath, second: StrPath) -> str | None:
    """The first label on which two databases' maps differ. One map may go on where the other ends."""
    names, other_names = class_names(first), class_names(second)
    for label in range(min(len(names), len(other_names))):
        if names[label] != other_names[label]:
            return f"label {label} is {names[label]!r} in {first}, but {other_names[label]!r} in {second}"
    return None
