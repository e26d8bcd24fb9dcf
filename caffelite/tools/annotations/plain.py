"""A text file for each image, with a box on each line: YOLO's, or the SSD fork's."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from caffelite.data.label_map import is_label_map, read_labels
from caffelite.data.lists import numbered_lines, parse_number
from caffelite.errors import DataError, FormatError, blaming
from caffelite.files import StrPath
from caffelite.text import read_utf8
from caffelite.tools.annotations.boxes import Annotation, Box

NAME_FILES = "classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml"
"""Where LabelImg, CVAT, Roboflow and Ultralytics keep the names of YOLO's classes."""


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


def read_yolo_set(path: Path) -> YoloSet:
    """From a file with a name on each line, or a YAML file with `names` as a list or by number. It may have none."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        if is_label_map(lines := read_labels(path)):
            raise FormatError(f"{path} is a label map, and not a list of names. Pass it as -label_map_file")
        return YoloSet(dict(enumerate(lines)), has_keypoints=False)
    settings = _read_yaml(path)
    if not isinstance(settings, dict):
        return YoloSet({}, has_keypoints=False)
    names = settings.get("names")
    by_number = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else names
    numbered = by_number if isinstance(by_number, dict) else {}
    for number, name in numbered.items():
        if not (number.isdecimal() and isinstance(name, str) and name.strip()):
            raise FormatError(f"{path}: `names` needs a number and a name for each class, and {number!r} is not so")
    return YoloSet({int(number): name for number, name in numbered.items()}, "kpt_shape" in settings)


def read_classes(path: StrPath) -> list[str]:
    """The names in such a file, which must number them from 0 without a gap."""
    names = read_yolo_set(Path(path)).names
    if missing := set(range(len(names) or 1)) - names.keys():
        raise FormatError(f"{path} has no name for class {min(missing)}")
    return [names[number] for number in range(len(names))]


def _read_yaml(path: Path) -> object:
    """Every scalar is text, even a class named `no` or `007`."""
    try:
        return yaml.load(read_utf8(path), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FormatError(f"{path}, line {line}: not readable as YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise FormatError(f"{path} is nested too deeply, or has characters that YAML does not allow") from None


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
