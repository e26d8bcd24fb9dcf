"""Giving classes their labels: by a label map, or in a new one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from caffelite.data.label_map import DETECTION_LABEL_MAP, display_names, read_label_map
from caffelite.data.lists import numbered_lines, parse_number
from caffelite.errors import CaffeError, DataError, DefinitionError, FormatError, blaming, did_you_mean, warn
from caffelite.files import StrPath
from caffelite.proto.caffe_pb2 import LabelMap, LabelMapItem
from caffelite.proto.text import write_text
from caffelite.tools.annotations.boxes import Annotation, class_name
from caffelite.tools.sources import check_spellings, natural_order

_BACKGROUND = LabelMapItem(name="none_of_the_above", label=0, display_name="background")
_BACKGROUND_NAMES = "background", "none_of_the_above", "__background__", "_background_"


def create_label_map(
    names: StrPath, output: StrPath | None = None, include_background: bool = False, delimiter: str = " "
) -> LabelMap:
    """Read lines of `name [label [display name]]`, and save them as a LabelMap if there is an `output`.

    Any character of `delimiter` parts the fields.
    """
    label_map, width = LabelMap(item=[_BACKGROUND] * include_background), 0
    for number, line in numbered_lines(names, "strict"):
        fields = _fields(line, delimiter)
        width = width or len(fields)
        with blaming(f"{names}, line {number}"):
            if len(fields) != width or width > 3:
                raise FormatError(
                    f"{line!r} has {len(fields)} fields, but every line needs as many, of name, label and display "
                    "name. If names hold spaces, pass another -delimiter"
                )
            if width == 1:
                label = len(label_map.item)
            else:
                with blaming("bad label (if names hold spaces, pass another -delimiter)"):
                    label = int(parse_number(fields[1], integer=True))
            if include_background and label == 0:
                raise DataError(f"{fields[0]!r} has label 0, which -include_background gives to the background")
        label_map.item.add(name=fields[0], label=label, display_name=fields[2] if width == 3 else fields[0])
    if not width:
        raise DataError(f"{names} lists no classes")
    if output is not None:
        write_text(output, label_map)
    return label_map


def checked_label_map(path: StrPath, refuse_repeats: bool) -> LabelMap:
    """A user's map. In the fork the last item of a name counts, unless repeats are refused."""
    label_map, names = read_label_map(path), set()
    if not label_map.item:
        raise DefinitionError(f"{path} has no items")
    for item in label_map.item:
        if not item.HasField("label") or item.label < 0:
            raise DefinitionError(f"{path}: the item {item.name!r} needs a label of 0 or more")
        if item.name in names and refuse_repeats:
            raise DefinitionError(f"{path}: the name {item.name!r} is there twice")
        names.add(item.name)
    return label_map


def new_label_map(annotations: Iterable[Annotation], declared: Sequence[str]) -> LabelMap:
    """Label 0 is the background. The classes follow as they are declared, or else numbered, or else sorted."""
    if declared := list(map(class_name, declared)):
        labels = dict(enumerate(declared[declared[0].lower() in _BACKGROUND_NAMES :], 1))
        first = [LabelMapItem(name=declared[0], label=0)] if len(labels) < len(declared) else [_BACKGROUND]
        return LabelMap(item=first + [LabelMapItem(name=name, label=label) for label, name in labels.items()])
    firsts = {}  # the first box of each class, and its file
    for annotation in annotations:
        for box in annotation.boxes:
            if box.name not in firsts:
                firsts[box.name] = box, annotation.path
    check_spellings((name, f"{path}, line {box.line}") for name, (box, path) in firsts.items())
    label_map = LabelMap(item=[_BACKGROUND])
    for position, name in enumerate(sorted(firsts, key=natural_order), 1):
        label = firsts[name][0].label
        label_map.item.add(name=name, label=position if label is None else label)
    return label_map


class Numbering:
    """Finds the labels of boxes in a map, by name or else by display name."""

    def __init__(self, label_map: LabelMap) -> None:
        items = label_map.item
        self._labels = {class_name(item.display_name): item.label for item in items if item.display_name}
        self._labels |= {class_name(item.name): item.label for item in items}
        self._numbers = {str(item.label): item.label for item in items}

    def labels(self, annotation: Annotation) -> list[int]:
        labels = []
        for box in annotation.boxes:
            holds_label = box.label is not None and not annotation.in_fractions  # as the fork's text files do
            if (label := (self._numbers if holds_label else self._labels).get(box.name)) is None:
                advice = did_you_mean(box.name, self._labels)
                if box.label is not None and annotation.in_fractions:
                    advice = " Pass -labels with the names of YOLO's classes."
                raise DataError(
                    f"{annotation.path}, line {box.line}: the class {box.name!r} is not in the label map.{advice}"
                )
            labels.append(label)
        return labels


def compare_with_neighbours(label_map: LabelMap, database: StrPath) -> None:
    """Warn if a database in the same folder gives one of these classes another label."""
    ours = {name: label for label, name in display_names(label_map).items() if label}
    for path in sorted(Path(database).parent.glob(f"[!.]*/{DETECTION_LABEL_MAP}")):
        theirs = {}
        with suppress(CaffeError):
            theirs = {name: label for label, name in display_names(read_label_map(path)).items() if label}
        if moved := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            warn(
                f"The class {moved[0]!r} has label {ours[moved[0]]} in {database}, but {theirs[moved[0]]} in "
                f"{path.parent}. If one net is to use both, convert with -label_map_file {path}"
            )
            return


def _fields(line: str, delimiter: str) -> list[str]:
    """A space as the delimiter stands for any run of blank space."""
    for character in delimiter + "\t" * (" " in delimiter):
        line = line.replace(character, "\0")
    return [field.strip() for field in line.split("\0") if field.strip()] or [""]
