"""Which images there are and which boxes each has, from a list file, a COCO file or the files in a folder."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from unicodedata import normalize

from caffelite.data.lists import numbered_lines, split_pair
from caffelite.errors import CaffeError, DataError, FileError, FormatError, blaming, warn
from caffelite.files import StrPath, describe
from caffelite.log import logger
from caffelite.tools.annotations import coco, plain, voc
from caffelite.tools.annotations.boxes import Annotation, class_name
from caffelite.tools.predict import IMAGE_TYPES
from caffelite.tools.sources import on_disk, prefix_of, skipping

LabelType = Literal["xml", "json", "txt", "yolo"]
Unannotated = Literal["background", "skip"]

_ENDINGS = {"xml": ".xml", "json": ".json", "txt": ".txt", "yolo": ".txt"}
_IMAGE_ENDINGS = tuple(f".{ending}" for ending in IMAGE_TYPES)
_ROLES = {"jpegimages", "images", "annotations", "labels"}  # folders that part the images from their annotations
_OTHER_FOLDERS = {"__MACOSX", "ImageSets", "SegmentationClass", "SegmentationObject"}


class Labelled(NamedTuple):
    name: str  # of the image file, below the root
    place: str  # where it was listed, for messages
    annotation: Annotation | None  # None if the image is to be skipped


class _Pair(NamedTuple):
    name: str
    place: str
    annotation: str  # a path, or "" if there is none


@dataclass
class Finder:
    """Reads the annotations of the images below `root`. The other fields are flags of `convert_annoset`."""

    root: StrPath
    label_type: LabelType | None = None
    unannotated: Unannotated | None = None
    skip_bad: bool = False
    names: Sequence[str] = ()
    """Of YOLO's classes, in place of those that come with the files."""
    classes: list[str] = field(init=False, default_factory=list)
    """Those that the set declares, in its own order, once it has been read."""
    _yolo_sets: dict[Path, plain.YoloSet] = field(init=False, default_factory=dict)
    _unlisted: list[str] = field(init=False, default_factory=list)

    def find(self, source: StrPath | None) -> list[Labelled]:
        """`source` is a COCO file, a folder of annotations or a list file. By default it is the root."""
        path = Path(self.root if source is None else source)
        if source is None or path.is_dir():
            return self._from_folder(path, None)
        if path.suffix.lower() == ".json":
            return self._from_coco(path)
        lines = [(f"{source}, line {number}", line) for number, line in numbered_lines(path)]
        if lines and not split_pair(lines[0][1]):
            return self._from_folder(Path(self.root), lines)
        return self._read(self._from_pairs(lines), self.label_type)

    def unlisted(self) -> Iterator[Annotation]:
        """The sound VOC files that a list left out. With their classes, every list of a folder gets the same map."""
        for path in self._unlisted:
            with suppress(CaffeError):
                yield voc.read_voc(path)

    def _from_pairs(self, lines: Iterable[tuple[str, str]]) -> list[_Pair]:
        prefix, pairs = prefix_of(self.root), []
        for place, line in lines:
            with skipping(self.skip_bad):
                if not (pair := split_pair(line)):
                    raise FormatError(f"{place}: a line has an image and its annotation file, not {line!r}")
                pairs.append(_Pair(pair[0], place, on_disk(prefix + pair[1])))
        return pairs

    def _from_coco(self, path: Path) -> list[Labelled]:
        images, self.classes = coco.read_coco(str(path), self.skip_bad)
        # COCO's instances_val2017.json is for val2017/, and CVAT's instances_default.json for images/default/.
        subset, beside = path.stem.partition("_")[2], os.path.relpath(path.parent, self.root)
        folders = [PurePosixPath(folder) for folder in ("", f"images/{subset}", "images", subset, beside)]
        present = (folder for name in images for folder in folders if Path(self.root, folder, name).is_file())
        folder = next(present, folders[0])
        places = {name: f"{path}, line {found.line}" for name, found in images.items() if found}
        return [Labelled(str(folder / name), places.get(name, ""), found) for name, found in images.items()]

    def _from_folder(self, folder: Path, subset: list[tuple[str, str]] | None) -> list[Labelled]:
        """An annotation belongs to the image of the same name. A `subset` has the lines of a list of such names."""
        files = _files_in(Path(self.root))
        images = _by_key((name for name in files if name.lower().endswith(_IMAGE_ENDINGS)), self.root)
        if not images:
            raise FileError(f"{describe(self.root)} has no images in it")
        files = files if folder == Path(self.root) else _files_in(folder)
        label_type = self.label_type or _only_type(folder, files, images)
        ending = _ENDINGS[label_type or "json"]
        candidates = (name for name in files if name.lower().endswith(ending))
        annotations = _by_key((name for name in candidates if name.rpartition("/")[2] not in plain.NAME_FILES), folder)
        if not annotations.keys() & images.keys():
            if ending == ".json" and len(annotations) == 1 and subset is None:
                return self._from_coco(folder / annotations.popitem()[1])
            raise _nothing_found(folder, list(annotations.values()) if ending == ".json" else [])

        if subset is None:
            chosen = [(key, "") for key in images]
            _warn_of_strays(folder, annotations, images)
            _warn_if_mixed(self.root, images)
        else:
            chosen = []
            for place, line in subset:
                with skipping(self.skip_bad):
                    chosen.append((_listed_key(place, line, images), place))
        self.classes = voc.declared_classes(folder) if label_type == "xml" else []
        paths = {key: str(folder / name) for key, name in annotations.items()}
        if subset is not None and label_type == "xml":
            self._unlisted = [paths[key] for key in sorted(paths.keys() - {key for key, _ in chosen})]
        return self._read([_Pair(images[key], place, paths.get(key, "")) for key, place in chosen], label_type)

    def _read(self, pairs: Sequence[_Pair], label_type: LabelType | None) -> list[Labelled]:
        missing = [pair for pair in pairs if not os.path.exists(pair.annotation)]  # noqa: PTH110, as Path("") exists
        if missing and not (self.unannotated or self.skip_bad):
            name, place, path = missing[0]
            with blaming(place):
                raise FileError(
                    f"{name!r} has no annotation file{f' {describe(path)}' if path else ''}, as is so for "
                    f"{len(missing):,} of the {len(pairs):,} images. Pass -unannotated background if they show no "
                    "objects, or -unannotated skip if they have not been labelled"
                )
        found, absent = [], set(missing)
        for pair in pairs:
            annotation = None
            if pair not in absent:
                with skipping(self.skip_bad):
                    annotation = self._annotation(pair, label_type)
            elif self.unannotated == "background":
                annotation = Annotation(pair.name, [])
            found.append(Labelled(pair.name, pair.place, annotation))
        return found

    def _annotation(self, pair: _Pair, label_type: LabelType | None) -> Annotation:
        path = pair.annotation
        match label_type or Path(path).suffix[1:].lower():
            case "json":
                return coco.read_coco_image(path)
            case "txt":
                return plain.read_corners(path)
            case "yolo":
                return plain.read_yolo(path, self._yolo_set(Path(path).parent))
        return voc.read_voc(path)

    def _yolo_set(self, folder: Path) -> plain.YoloSet:
        """From the nearest file of names, which may be two folders above the root, as it is for `images/train`."""
        if folder not in self._yolo_sets:
            limit = Path(self.root).resolve().parent.parent
            above = [parent for parent in folder.resolve().parents if parent.is_relative_to(limit)]
            files = (parent / name for parent in (folder, *above) for name in plain.NAME_FILES)
            path = next(filter(Path.is_file, files), None)
            found = plain.read_yolo_set(path) if path else plain.YoloSet({}, has_keypoints=False)
            if path and not self.names:
                if path.suffix == ".yaml" and not found.names:
                    raise FormatError(f"{path} lacks `names`. Pass -labels, with a name on each line")
                logger.info(f"The class names for {folder} are in {path}.")
            given = dict(enumerate(self.names)) or found.names
            names = {index: class_name(name) for index, name in given.items()}
            self._yolo_sets[folder] = found._replace(names=names)
            self.classes = list(dict.fromkeys([*self.classes, *(names[index] for index in sorted(names))]))
        return self._yolo_sets[folder]


def _files_in(folder: Path) -> list[str]:
    """The files at any depth, sorted, but for hidden ones and VOC's masks and lists."""
    if not folder.is_dir():
        raise FileError(f"The folder {describe(folder)} does not exist")
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may form a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _OTHER_FOLDERS)
        start = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        files += [start + name for name in names if not name.startswith(".")]
    return sorted(files)


def _key(name: str) -> str:
    """What an image and its annotation have in common: `images/train/a.jpg` and `labels/train/a.txt` are `train/a`."""
    *folders, file = normalize("NFC", name).split("/")
    return "/".join([*(folder for folder in folders if folder.lower() not in _ROLES), file.rpartition(".")[0]])


def _by_key(names: Iterable[str], folder: StrPath) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (first := found.setdefault(_key(name), name)) != name:
            raise DataError(f"{first!r} and {name!r} in {folder} cannot be told apart. Rename one, or use a list file")
    return found


def _listed_key(place: str, line: str, images: Mapping[str, str]) -> str:
    """VOC lists names without an ending. YOLO lists paths, whose first folders may be those of another machine."""
    parts = _key(line.replace("\\", "/") + "." * (not line.lower().endswith(_IMAGE_ENDINGS))).split("/")
    for start in range(len(parts)):
        if (key := "/".join(parts[start:])) in images:
            return key
    raise FileError(f"{place}: there is no image named {line!r}")


def _only_type(folder: Path, files: Sequence[str], images: Mapping[str, str]) -> LabelType | None:
    """The format of the files that are named like images, if there are any."""
    endings = {name[name.rfind(".") :].lower() for name in files if _key(name) in images}
    kinds: tuple[LabelType, ...] = "xml", "yolo", "json"
    found = [kind for kind in kinds if _ENDINGS[kind] in endings]
    if len(found) > 1:
        raise DataError(f"{describe(folder)} has annotations in {' and '.join(found)}. Choose one with -label_type")
    return found[0] if found else None


def _nothing_found(folder: Path, coco_files: Sequence[str]) -> CaffeError:
    if coco_files:
        return DataError(f"Name a COCO file after ROOT. {describe(folder)} has {', '.join(coco_files[:5])}")
    return FileError(
        f"{describe(folder)} has no annotation files that are named like the images. "
        "If they are elsewhere, name their folder or a list file after ROOT"
    )


def _warn_of_strays(folder: Path, annotations: Mapping[str, str], images: Mapping[str, str]) -> None:
    """Only among other annotations, since a text file elsewhere may be anything."""
    homes = {name.rpartition("/")[0] for key, name in annotations.items() if key in images}
    others = [name for key, name in annotations.items() if key not in images]
    if strays := [folder / name for name in others if name.rpartition("/")[0] in homes]:
        warn(f"{len(strays):,} of the annotation files have no image and are left out, such as {strays[0]}")


def _warn_if_mixed(root: StrPath, images: Iterable[str]) -> None:
    folders = {re.sub(r"^obj_|_data$|\d+$", "", part.lower()) for key in images for part in key.split("/")[:-1]}
    if "train" in folders and (held_out := folders & {"val", "valid", "validation", "test"}):
        warn(f"The train and {min(held_out)} folders in {root} become one set. Convert each alone to keep them apart")
