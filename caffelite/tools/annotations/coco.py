"""COCO: one JSON file for a whole set. SSD's scripts split it into a file for each image."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from caffelite.errors import FormatError
from caffelite.garbage import uncollected
from caffelite.text import read_utf8
from caffelite.tools.annotations.boxes import Annotation, Box, Size, class_name, stated_size
from caffelite.tools.sources import skipping

_TO_NEXT_BRACE = re.compile(r'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+([{}])')
_LINE = "\0line"  # a key that each object gains
_UNUSED = "segmentation", "keypoints"  # most of a file, so they are dropped while it is parsed

Object = dict[str, Any]


class Coco(NamedTuple):
    images: dict[str, Annotation | None]  # by file name, and None where a bad box was skipped
    classes: list[str]  # in the order of their ids


@uncollected()
def read_coco(path: str, skip_bad: bool = False) -> Coco:
    document = _Document(path)
    categories = document.by_id("categories")
    names = {key: document.class_name(category, "name") for key, category in categories.items()}
    images = document.by_id("images")
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    used, spoilt = set(), set()
    for entry in document.objects("annotations"):
        image = ""
        try:  # costs nothing, unlike a `with` block
            image = document.text(entry, "image_id")
            category = document.text(entry, "category_id")
            if image not in images:
                raise document.error(entry, f"no image has the id {image}")
            if category not in names:
                raise document.error(entry, f"no category has the id {category}")
            boxes[image].append(document.box(entry, names[category]))
            used.add(category)
        except FormatError:
            spoilt.add(image)
            with skipping(skip_bad):
                raise

    by_name: dict[str, Annotation | None] = {}
    for key, entry in images.items():
        name = document.text(entry, "file_name").replace("\\", "/")
        if name in by_name:
            raise document.error(entry, f"the image {name!r} is listed twice")
        by_name[name] = None if key in spoilt else Annotation(path, boxes[key], document.size(entry), entry[_LINE])

    # Roboflow adds a category 0 that is only the parent of the others.
    if "0" in names and "0" not in used:
        parents = [category.get("supercategory") for key, category in categories.items() if key != "0"]
        if names["0"] in parents:
            del names["0"]
    in_order = sorted(names, key=lambda key: (len(key), key))
    return Coco(by_name, list(dict.fromkeys(names[key] for key in in_order)))


def read_coco_image(path: str) -> Annotation:
    """The fork's file for one image, in which a category's id serves as its name."""
    document = _Document(path)
    boxes = [document.box(entry, document.class_name(entry, "category_id")) for entry in document.objects("annotation")]
    if not isinstance(image := document.root.get("image"), dict):
        return Annotation(path, boxes)
    return Annotation(path, boxes, document.size(image), image[_LINE])


class _Document:
    """A JSON object in which every object knows its line."""

    def __init__(self, path: str) -> None:
        self.path = path
        text = read_utf8(path)
        lines = _object_lines(text)

        def finish(entry: Object) -> Object:
            entry[_LINE] = next(lines)
            for key in _UNUSED:
                entry.pop(key, None)
            return entry

        try:
            self.root: Object = json.loads(text, object_hook=finish)
        except json.JSONDecodeError as error:
            raise FormatError(f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise FormatError(f"{path} is nested too deeply, or holds a number of thousands of digits") from None
        if not isinstance(self.root, dict):
            raise FormatError(f"{path} is not in COCO's format, which is one JSON object")

    def error(self, entry: Object, cause: str) -> FormatError:
        """The id helps in a file that is one long line."""
        identity = f" (id {entry['id']!r})" if "id" in entry else ""
        return FormatError(f"{self.path}, line {entry[_LINE]}{identity}: {cause}")

    def objects(self, key: str) -> list[Object]:
        entries = self.root.get(key)
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.error(self.root, f"COCO's format needs a list of objects named {key!r}")
        return entries

    def by_id(self, key: str) -> dict[str, Object]:
        found: dict[str, Object] = {}
        for entry in self.objects(key):
            if found.setdefault(self.text(entry, "id"), entry) is not entry:
                raise self.error(entry, f"two {key} have this id")
        return found

    def text(self, entry: Object, key: str) -> str:
        """A name or an id. Some tools write an id as 7 in one place, and as "7" or 7.0 in another."""
        value = entry.get(key)
        if type(value) is int or (type(value) is float and value.is_integer()):
            return str(int(value))
        if not isinstance(value, str) or not value.strip():
            raise self.error(entry, f"{key!r} must be a name or a whole number, but is {_show(value)}")
        return value.strip()

    def class_name(self, entry: Object, key: str) -> str:
        name = class_name(self.text(entry, key))
        if re.search(r"[\0-\x1f\ud800-\udfff]", name):
            raise self.error(entry, f"the name {name!r} has characters that are not text")
        return name

    def size(self, image: Object) -> Size | None:
        return stated_size(*self._numbers(image, "the size", [image.get("width") or 0, image.get("height") or 0], 2))

    def box(self, entry: Object, name: str) -> Box:
        left, top, width, height = self._numbers(entry, "'bbox'", entry.get("bbox"), 4)
        if (is_crowd := entry.get("iscrowd")) not in (None, 0, 1, "0", "1"):
            raise self.error(entry, f"'iscrowd' must be 0 or 1, but is {_show(is_crowd)}")
        return Box(name, (left, top, left + width, top + height), is_crowd in (1, "1"), entry[_LINE])

    def _numbers(self, entry: Object, what: str, values: Any, count: int) -> list[float]:
        try:
            numbers = list(map(float, values)) if isinstance(values, list) else []
        except (TypeError, ValueError, OverflowError):
            numbers = []
        if len(numbers) != count or not math.isfinite(sum(numbers)):
            raise self.error(entry, f"{what} must be {count} numbers, but is {_show(values)}")
        return numbers


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object starts, in the order in which they end, which is that of a parser's hook."""
    line, unfinished = 1, []
    for found in _TO_NEXT_BRACE.finditer(text):
        line += text.count("\n", *found.span())
        if found[1] == "{":
            unfinished.append(line)
        else:
            yield unfinished.pop()


def _show(value: Any) -> str:
    return "missing" if value is None else "an object" if isinstance(value, dict) else repr(value)[:80]
