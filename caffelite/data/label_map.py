"""The names of a database's classes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from caffelite.errors import CaffeError, DataError, warn
from caffelite.files import StrPath, as_path
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import LabelMap, LayerParameter
from caffelite.proto.text import parse_text, read_text, write_text
from caffelite.text import read_lines

LABEL_MAP = "labels.txt"  # in a database's folder, where both libraries ignore it
DETECTION_LABEL_MAP = "labelmap.prototxt"  # in its place, in a database of AnnotatedDatums
MASK_LABEL_MAP = "mask_labels.txt"  # in its place, in a database of masks. It marks one as such, even if it is empty


class MaskClasses(list[str]):
    """The names of classes whose numbers are the records' pixels."""


_ITEM = re.compile(r"item\s*:?\s*[{<\[]")  # how SSD's label map begins
_LARGEST_LABEL = 1 << 20


def read_labels(path: StrPath) -> list[str]:
    """A class name from each line that is not blank."""
    return [line for line in read_lines(path) if line]


def read_label_map(path: StrPath) -> LabelMap:
    """SSD's file of items, each with a name, a label and perhaps a name to display."""
    return parse_text(read_text(path), LabelMap, str(path))


def display_names(label_map: LabelMap) -> dict[int, str]:
    """Where several names share a label, the first one stands for it."""
    return {item.label: item.display_name or item.name for item in reversed(label_map.item)}


def save_classes(database: Path, classes: Sequence[str] | LabelMap) -> None:
    """Keep a classifier's names, or a detector's map, in a database's folder."""
    if isinstance(classes, LabelMap):
        write_text(database / DETECTION_LABEL_MAP, classes)
    elif classes or isinstance(classes, MaskClasses):
        file = MASK_LABEL_MAP if isinstance(classes, MaskClasses) else LABEL_MAP
        (database / file).write_bytes("".join(f"{name}\n" for name in classes).encode())


def load_classes(database: StrPath) -> Sequence[str] | LabelMap:
    if (path := as_path(database) / DETECTION_LABEL_MAP).exists():
        return read_label_map(path)
    if holds_masks(database):
        return MaskClasses(read_labels(as_path(database) / MASK_LABEL_MAP))
    path = as_path(database) / LABEL_MAP
    return read_labels(path) if path.exists() else []


def is_label_map(lines: Sequence[str]) -> bool:
    """Whether these are the lines of SSD's label map, and not a list of names."""
    return bool(_ITEM.match(" ".join(line for line in lines if not line.startswith("#")).lstrip()))


def read_names(path: StrPath) -> list[str]:
    """The name of each label, from a file with one on each line or from SSD's label map, whose gaps get no name."""
    lines = read_lines(path)
    if not is_label_map(lines):
        return [line for line in lines if line]
    names = display_names(parse_text("\n".join(lines), LabelMap, str(path)))
    if wrong := [label for label in names if not 0 <= label <= _LARGEST_LABEL]:
        raise DataError(f"{path}: '{names[wrong[0]]}' has label {wrong[0]}, but labels go from 0 to {_LARGEST_LABEL}")
    return [names.get(label, "") for label in range(max(names, default=-1) + 1)]


def holds_masks(database: StrPath) -> bool:
    return (as_path(database) / MASK_LABEL_MAP).exists()


def class_names(database: StrPath) -> Mapping[int, str]:
    """The name of each label, if the database was made from named classes."""
    classes = load_classes(database)
    return display_names(classes) if isinstance(classes, LabelMap) else dict(enumerate(classes))


def names_for(layers: Iterable[LayerParameter]) -> Mapping[int, str]:
    """From the first of these layers that has any: in its database's folder, or else in the label map that it names."""
    for layer in layers:
        if layer.data_param.source and (names := class_names(layer.data_param.source)):
            return names
        if as_path(path := layer.annotated_data_param.label_map_file).is_file():
            return {label: name for label, name in enumerate(read_names(path)) if name}
    return {}


def labels_path(prototxt: StrPath) -> Path:
    """Where the names of a deploy net's classes lie."""
    path = as_path(prototxt)
    return path.with_name(f"{path.stem}_labels.txt")


def known_labels(definition: NetDefinition) -> list[str]:
    """The names in the net's databases, or else those beside its prototxt. A class without a name gets its number."""
    if names := names_for(definition.param.layer):
        return [" ".join(names.get(label, "").split()) or str(label) for label in range(max(names) + 1)]
    return read_names(path) if (path := labels_path(definition.origin)).is_file() else []


def disagreement(first: StrPath, second: StrPath) -> str | None:
    """The first label on which two databases' maps differ. One map may go on where the other ends."""
    names, other_names = class_names(first), class_names(second)
    if (as_path(first) / DETECTION_LABEL_MAP).exists():  # the background goes by many names
        names = {label: name for label, name in names.items() if label}
    for label in sorted(names.keys() & other_names.keys()):
        if names[label] != other_names[label]:
            return f"label {label} is {names[label]!r} in {first}, but {other_names[label]!r} in {second}"
    labels = {name: label for label, name in names.items()}
    for label, name in other_names.items():
        if name in labels and label not in names:
            return f"{name!r} has label {labels[name]} in {first}, but {label} in {second}"
    return None


def warn_of_disagreement(learned: StrPath, tested: StrPath) -> None:
    """For a net that has the classes of one database, and is tested on another."""
    difference = None
    with suppress(CaffeError):  # the net does not need the files
        difference = disagreement(learned, tested)
    if difference:
        warn(
            f"The label maps of the databases disagree: {difference}. Tests will be scored against the wrong "
            "classes. Convert both with the same -labels file, or for boxes the same -label_map_file."
        )
