"""A database's records as pictures: on one sheet, or a file each."""

import csv
import re

import numpy as np

from caffelite.data.label_map import class_names
from caffelite.db import Record, open_db
from caffelite.errors import DataError, blaming
from caffelite.files import StrPath, explaining_write, new_folder
from caffelite.text import inert, printable
from caffelite.tools.encoding import encode_image
from caffelite.tools.inspection import decode, records_of
from caffelite.tools.predict import IMAGE_TYPES
from caffelite.tools.sheets import Tile, save_sheet, thumbnail, viewable
from caffelite.tools.work import in_parallel


def contact_sheet(source: StrPath, output: StrPath, count: int = 60) -> None:
    """Draw `count` records from all over the database, each above its label."""
    with open_db(source) as db, blaming(f"Database {db.source}"):
        if not len(db):
            raise DataError("It has no records")
        # At random, since even steps may meet only one class of a database whose labels cycle.
        places = set(np.random.default_rng(0).choice(len(db), min(count, len(db)), replace=False).tolist())
        entries = list(map(decode, db.lookup([key for place, key in enumerate(db.keys()) if place in places])))

    names = class_names(source)
    tiles = [
        Tile(thumbnail(pixels), f"{datum.label} {names.get(datum.label, '')}".strip()) for _, datum, pixels in entries
    ]
    save_sheet(tiles, output)


def export_images(source: StrPath, folder: StrPath, limit: int | None = None) -> int:
    """Write each record to a new folder as a PNG, with an index.csv that `convert_imageset` reads, and count them."""
    names, count = class_names(source), 0
    with open_db(source) as db, new_folder(folder) as draft, explaining_write(folder), blaming(f"Database {db.source}"):

        def export(numbered: tuple[int, Record]) -> list[object]:
            key, datum, pixels = decode(numbered[1])
            text = key.decode(errors="backslashreplace")
            name = f"{numbered[0]:08d}_{_harmless(text)}".rstrip("_") + ".png"
            (draft / name).write_bytes(encode_image(viewable(pixels), "png"))
            return [name, datum.label, inert(names.get(datum.label, "")), inert(printable(text))]

        with (draft / "index.csv").open("w", newline="", encoding="utf-8") as file:
            index = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            index.writerow(["file", "label", "class", "key"])
            for row in in_parallel(export, enumerate(records_of(db, limit))):
                index.writerow(row)
                count += 1
    return count


def _harmless(key: str) -> str:
    """The telling part of a key, in characters that mean nothing to a file system or a shell."""
    stem = re.sub(rf"^\d{{8,}}_?|\.({'|'.join(IMAGE_TYPES)})$", "", key, flags=re.IGNORECASE)
    return re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")[-100:]
