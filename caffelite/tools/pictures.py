"""A database's records as pictures: on one sheet, or a file each."""

import csv
import re
from collections.abc import Iterator, Mapping

import numpy as np

from caffelite.data.annotated import Objects
from caffelite.data.label_map import class_names, holds_masks, load_classes, save_classes
from caffelite.db import Record, open_db
from caffelite.errors import DataError, blaming
from caffelite.files import StrPath, explaining_write, new_folder
from caffelite.proto.caffe_pb2 import LabelMap
from caffelite.text import inert, printable
from caffelite.tools import drawing
from caffelite.tools.annotations.boxes import Box
from caffelite.tools.annotations.voc import write_voc
from caffelite.tools.encoding import encode_image
from caffelite.tools.inspection import Entry, decode, records_of
from caffelite.tools.mask_sheets import mask_tile
from caffelite.tools.predict import IMAGE_TYPES
from caffelite.tools.sheets import LARGE, Tile, save_sheet, thumbnail, viewable
from caffelite.tools.work import in_parallel

_MOST_CAPTIONS = 10  # in a tile. More would hide its picture


def contact_sheet(source: StrPath, output: StrPath, count: int = 60) -> None:
    """Draw `count` records from all over the database, each above its label, with its boxes, or as a mask."""
    with open_db(source) as db, blaming(f"Database {db.source}"):
        if not len(db):
            raise DataError("It has no records")
        # At random, since even steps may meet only one class of a database whose labels cycle.
        places = set(np.random.default_rng(0).choice(len(db), min(count, len(db)), replace=False).tolist())
        entries = list(map(decode, db.lookup([key for place, key in enumerate(db.keys()) if place in places])))

    names = class_names(source)
    if holds_masks(source):
        save_sheet([mask_tile(entry.pixels, names) for entry in entries], output)
    else:
        save_sheet([_tile(entry, names) for entry in entries], output)


def _tile(entry: Entry, names: Mapping[int, str]) -> Tile:
    if entry.objects is None:
        return Tile(thumbnail(entry.pixels), f"{entry.datum.label} {names.get(entry.datum.label, '')}".strip())
    picture = thumbnail(entry.pixels, LARGE)
    drawn = []
    for name, corners, difficult, _, label in _boxes(entry.objects, picture.size, names):
        left, top, right, bottom = np.nan_to_num(corners).clip(0, np.tile(picture.size, 2) - 1).tolist()
        caption = printable(name)[:20] + "?" * difficult if len(entry.objects.labels) <= _MOST_CAPTIONS else ""
        sorted_corners = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        drawn.append(drawing.Box(sorted_corners, label or 0, caption))
    drawing.outline(picture, drawn)
    return Tile(picture, entry.key.decode(errors="backslashreplace").rpartition("/")[2])


def _boxes(objects: Objects, size: tuple[int, int], names: Mapping[int, str]) -> Iterator[Box]:
    """In pixels of a picture of this width and height."""
    corners = objects.corners.astype(np.float64) * np.tile(size, 2)
    for label, row, difficult in zip(
        objects.labels.tolist(), corners.tolist(), objects.difficult.tolist(), strict=True
    ):
        yield Box(names.get(label, str(label)), tuple(row), difficult, 0, label)


def export_images(source: StrPath, folder: StrPath, limit: int | None = None) -> int:
    """Write each record to a new folder as a PNG, with an index.csv that `convert_imageset` reads, and count them.

    Boxes go to a VOC file beside each image, and their label map is copied, for `convert_annoset`.
    """
    names, count = class_names(source), 0
    with open_db(source) as db, new_folder(folder) as draft, explaining_write(folder), blaming(f"Database {db.source}"):

        def export(numbered: tuple[int, Record]) -> list[object]:
            key, datum, pixels, objects = decode(numbered[1])
            text = key.decode(errors="backslashreplace")
            name = f"{numbered[0]:08d}_{_harmless(text)}".rstrip("_") + ".png"
            (draft / name).write_bytes(encode_image(viewable(pixels), "png"))
            if objects is not None:
                size = pixels.shape[2], pixels.shape[1]
                write_voc((draft / name).with_suffix(".xml"), size, _boxes(objects, size, names))
            return [name, datum.label, inert(names.get(datum.label, "")), inert(printable(text))]

        with (draft / "index.csv").open("w", newline="", encoding="utf-8") as file:
            index = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            index.writerow(["file", "label", "class", "key"])
            for row in in_parallel(export, enumerate(records_of(db, limit))):
                index.writerow(row)
                count += 1
        if isinstance(classes := load_classes(source), LabelMap):
            save_classes(draft, classes)
    return count


def _harmless(key: str) -> str:
    """The telling part of a key, in characters that mean nothing to a file system or a shell."""
    stem = re.sub(rf"^\d{{8,}}_?|\.({'|'.join(IMAGE_TYPES)})$", "", key, flags=re.IGNORECASE)
    return re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")[-100:]
