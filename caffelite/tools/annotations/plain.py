"""A text file for each image, with a box on each line: YOLO's, or the SSD fork's."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from caffelite.data.label_map import read_labels
from caffelite.data.lists import numbered_lines, parse_number
from caffelite.errors import DataError, FormatError, blaming
from caffelite.text import read_lines, read_utf8
from caffelite.tools.annotations.boxes import Annotation, Box

NAME_FILES = "classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml"
"""Where LabelImg, CVAT, Roboflow and Ultralytics keep the names of YOLO's classes."""

_QUOTED = r"""'(?:[^']|'')*'|"[^"]*\""""
_FLOW_ITEM = re.compile(rf"""#.*|(?:(\d+) *: *)?({_QUOTED}|[^\s,#\[\]{{}}][^\n,\[\]{{}}]*)""")
_BLOCK_ITEM = re.compile(rf"""^[ \t]*(?:-|['"]?(\d+)['"]? *:)[ \t]*({_QUOTED}|.*)""", re.MULTILINE)
_NAMES = re.compile(r"^names *:(.*(?:\n(?:[- \t#\]}].*)?)*)", re.MULTILINE)  # up to the next key


class YoloSet(NamedTuple):
    """What a set of YOLO files says of itself."""

    names: Mapping[int, str]
    has_keypoints: bool  # after each box, where they could be taken for a polygon


def read_corners(path: str) -> Annotation:
    """The fork's lines: a label and the corners, in pixels."""
    boxes = []
    for line, label, numbers in _rows(path):
        if len(numbers) != 4:
            raise FormatError(
                f"{path}, line {line}: a box is `label xmin ymin xmax ymax`, not {len(numbers) + 1} numbers"
            )
        if max(numbers) <= 1:
            raise FormatError(f"{path}, line {line}: these are not pixels. If they are YOLO's, pass -label_type yolo")
        left, top, right, bottom = numbers
        boxes.append(Box(str(label), (left, top, right, bottom), False, line, label))
    return Annotation(path, boxes)


def read_yolo(path: str, described: YoloSet) -> Annotation:
    """Lines of a class and, in fractions of the image, a centre and a size or the points of a polygon.

    YOLO counts classes from 0, which is SSD's background. So without names, class 0 is named "0" and has label 1.
    """
    names, boxes = described.names, []
    for line, index, row in _rows(path):
        numbers = row[:4] if described.has_keypoints else row
        if len(numbers) == 4:
            x, y, width, height = numbers
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(numbers) >= 6 and len(numbers) % 2 == 0:
            corners = min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])
        else:
            raise FormatError(f"{path}, line {line}: a box is `class x y width height`, not {len(numbers) + 1} numbers")
        if max(numbers) >= 2:
            raise FormatError(
                f"{path}, line {line}: YOLO's numbers are fractions of the image, and {max(numbers):g} is not. "
                "For corners in pixels, pass -label_type txt"
            )
        if names and index not in names:
            raise DataError(f"{path}, line {line}: class {index} has no name. The names end at class {max(names)}")
        boxes.append(
            Box(names[index], corners, False, line) if names else Box(str(index), corners, False, line, index + 1)
        )
    return Annotation(path, boxes, in_fractions=True)


def read_names(path: Path) -> dict[int, str]:
    """The name of each of YOLO's classes: the lines of a file, or `names` in a YAML file, as a list or by number."""
    if path.suffix != ".yaml":
        return dict(enumerate(read_labels(path)))
    section = _NAMES.search(read_utf8(path))
    text = section[1] if section else ""
    pattern = _FLOW_ITEM if re.match(r"\s*[\[{]", text) else _BLOCK_ITEM
    items = [item for item in pattern.finditer(text) if item[2] is not None]
    names = {int(item[1] or position): _scalar(item[2]) for position, item in enumerate(items)}
    if not names or not all(names.values()):
        raise FormatError(f"{path} lacks `names`, or one of them is empty. Pass -labels, with a name on each line")
    return names


def has_keypoints(path: Path) -> bool:
    """Whether a file of names is that of a set of poses."""
    return path.suffix == ".yaml" and any(line.startswith("kpt_shape") for line in read_lines(path))


def _rows(path: str) -> Iterator[tuple[int, int, list[float]]]:
    """Each line's own number, its class, and the numbers after that."""
    for line, text in numbered_lines(path):
        first, *others = text.split()
        with blaming(f"{path}, line {line}"):
            label = int(parse_number(first, integer=True))
            if not 0 <= label < 2**31 - 1:
                raise DataError(f"{label} is not the number of a class")
            numbers = list(map(parse_number, others))
        yield line, label, numbers


def _scalar(text: str) -> str:
    """A YAML string without its quotes, or else without a comment."""
    if re.fullmatch(_QUOTED, text):
        return text[1:-1].replace("''", "'")
    return re.sub(r"(^|\s)#.*", "", text).strip()
