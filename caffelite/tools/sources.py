"""Which images there are and what their labels are, from a list file, a CSV file or a folder of class folders."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from caffelite.data.lists import ListedPair, numbered_lines, parse_number, parse_pair, read_image_list
from caffelite.errors import CaffeError, DataError, FileError, FormatError, blaming, did_you_mean, warn
from caffelite.files import StrPath, describe
from caffelite.log import logger
from caffelite.text import printable, read_lines
from caffelite.tools.predict import IMAGE_TYPES

# Headers, as `_plain` spells them. The earlier is preferred.
_IMAGE_COLUMNS = ["path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img"]
_LABEL_COLUMNS = ["label", "labels", "class", "classname", "classid", "category", "target"]
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")


class Sample(NamedTuple):
    name: str  # of the file, below the root
    label: int
    place: str  # where it was listed, for messages


Listing = tuple[list[Sample], Sequence[str]]
"""The samples, and the name of each label if the classes have names."""


def from_list(path: StrPath, skip_bad: bool = False) -> list[Sample]:
    """Caffe's list file: a file name and a label on each line. With `skip_bad`, lines without one are left out."""
    try:
        listed = read_image_list(path, integers=True)
        return [Sample(name, int(labels[0]), f"{path}, line {line}") for line, name, labels in listed]
    except DataError:
        if not skip_bad:
            raise
    samples, skipped = [], []
    for number, line in numbered_lines(path):
        try:
            name, label = line.rsplit(maxsplit=1)
            samples.append(Sample(name, int(parse_number(label, integer=True)), f"{path}, line {number}"))
        except (ValueError, DataError):
            skipped.append(number)
    if skipped:
        warn(f"Skipped {len(skipped)} of the lines in {path} for want of an integer label, first line {skipped[0]}")
    return samples


def from_pairs(path: StrPath, skip_bad: bool = False) -> dict[Sample, ListedPair]:
    """A list of images with their masks. With `skip_bad`, lines without both are left out."""
    pairs = {}
    for number, line in numbered_lines(path):
        with skipping(skip_bad):
            pair = parse_pair(path, number, line)
            pairs[Sample(pair.image, 0, f"{path}, line {number}")] = pair
    return pairs


def from_folders(root: StrPath, classes: Sequence[str] = ()) -> Listing:
    """Each folder in `root` is a class, and holds its images at any depth. Hidden files and folders are left out."""
    if not Path(root).is_dir():
        raise FileError(f"The folder {describe(root)} does not exist")
    paths = [
        file.relative_to(root)
        for folder in sorted(Path(root).glob("[!.]*/"))
        for file in sorted(folder.rglob("*"))
        if folder.name != "__MACOSX" and not file.is_dir()
    ]
    visible = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    images = [path for path in visible if path.suffix[1:].lower() in IMAGE_TYPES]
    if not images:
        raise FileError(f"{describe(root)} has no class folders with images in them")
    if others := sorted(set(visible) - set(images)):
        warn(f"{len(others)} of the files in {root} are not named like images and are left out, such as {others[0]}")
    labels, classes = number_classes([path.parts[0] for path in images], classes, lambda _: describe(root))
    return [Sample(path.as_posix(), label, "") for path, label in zip(images, labels.tolist(), strict=True)], classes


def from_csv(path: StrPath, classes: Sequence[str] = (), columns: Sequence[str] = ()) -> Listing:
    """A table with a header. `columns` names that of the files and that of the labels, if they are not the usual."""
    wanted = [[_plain(name)] for name in columns] or [_IMAGE_COLUMNS, _LABEL_COLUMNS]
    lines = read_lines(path, strip=False)
    start, delimiter, header, (image_column, label_column) = _find_header(path, lines, wanted)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    names, texts, places = [], [], []
    try:
        for row in rows:
            cells, place = [cell.strip() for cell in row], f"{path}, line {start + rows.line_num}"
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise FormatError(
                    f"{place}: more cells than headers. Put quotes around a cell with {delimiter!r} in it"
                )
            cells += [""] * len(header)
            if not (cells[image_column] and cells[label_column]):
                raise FormatError(f"{place}: a row needs both {header[image_column]!r} and {header[label_column]!r}")
            names.append(cells[image_column])
            texts.append(cells[label_column])
            places.append(place)
    except csv.Error as error:
        raise FormatError(f"{path}, line {start + rows.line_num}: {error}") from error
    labels, classes = _csv_labels(texts, classes, places)
    return list(map(Sample, names, labels, places)), classes


def number_classes(
    names: Sequence[str], classes: Sequence[str], place: Callable[[int], str]
) -> tuple[NDArray[np.int64], Sequence[str]]:
    """The label of each name: its position in `classes`, by default among the sorted names."""
    classes = classes or sorted(set(names), key=natural_order)
    labels = {name: label for label, name in enumerate(classes)}
    for index, name in enumerate(names):
        if name not in labels:
            raise DataError(f"{place(index)}: the class {name!r} is not in the label map.{did_you_mean(name, classes)}")
        if name.splitlines() != [name]:
            raise DataError(f"{place(index)}: a class name is one line of text, not {name!r}")
    return np.array([labels[name] for name in names], np.int64), classes


def check_spellings(names: Iterable[tuple[str, str]]) -> None:
    """Refuse class names, each given with its place, that differ only as a slip of the hand does."""
    spellings: dict[str, str] = {}
    for name, place in names:
        if (first := spellings.setdefault(normalize("NFKC", name).casefold().strip(".\0"), name)) != name:
            raise DataError(f"{place}: {name!r} and {first!r} look alike. If both are meant, give a label map")


def prefix_of(root: StrPath) -> str:
    """Caffe puts the root before each name as it stands: a name may start with a slash, and a root be a prefix."""
    return os.fspath(root) + os.sep * (os.fspath(root)[-1:] not in ("", os.sep) and Path(root).is_dir())


def on_disk(path: str) -> str:
    """macOS writes an accent as a character of its own, so a list from there may spell a name unlike the file."""
    spellings = () if path.isascii() else (path, normalize("NFC", path), normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)


@contextmanager
def skipping(skip_bad: bool) -> Iterator[None]:
    """With `skip_bad`, bad input ends this block with a line in the log, and not with an error."""
    try:
        yield
    except CaffeError as error:
        if not skip_bad:
            raise
        logger.warning(f"Skipping {printable(str(error))}")


def _csv_labels(texts: list[str], classes: Sequence[str], places: list[str]) -> tuple[list[int], Sequence[str]]:
    """Numbers are labels as they stand, and words are class names. A mix takes a label map, as it may be a slip."""
    words = [index for index, text in enumerate(texts) if not _NUMBER.fullmatch(text)]
    if not words and not (classes and set(texts) <= set(classes)):
        return list(map(_whole, texts, places)), classes
    if not classes:
        if len(words) < len(texts):
            raise DataError(
                f"{places[words[0]]}: the label {texts[words[0]]!r} is a name, but others are numbers. "
                "If all are class names, list them in a label map"
            )
        check_spellings(zip(texts, places, strict=True))
    labels, classes = number_classes(texts, classes, places.__getitem__)
    return labels.tolist(), classes


def _whole(label: str, place: str) -> int:
    with blaming(f"{place}: bad label"):
        return int(parse_number(label, integer=True))


def _find_header(
    path: StrPath, lines: list[str], wanted: Sequence[Sequence[str]]
) -> tuple[int, str, list[str], list[int]]:
    """The header's line number, delimiter and cells, and where the wanted columns are. A title may stand above it."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            cells = [
                cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            ]
            plain = [_plain(cell) for cell in cells]
            found = [next((name for name in names if name in plain), "") for names in wanted]
            if all(found):
                if any(plain.count(name) > 1 for name in found):
                    raise FormatError(f"{path}, line {number}: the header names a column twice: {line.strip()!r}")
                return number, delimiter, cells, [plain.index(name) for name in found]
    raise FormatError(
        f"{path} has no header with a column for the files ({', '.join(wanted[0])}) and one for the labels "
        f"({', '.join(wanted[1])}). Add one, or name yours with -columns FILES,LABELS"
    )


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())


def natural_order(name: str) -> tuple[bool, int, str]:
    """Numbers sort by value, so that folders 0 to 10 get the labels 0 to 10."""
    return not name.isdecimal(), int(name) if name.isdecimal() else 0, name
