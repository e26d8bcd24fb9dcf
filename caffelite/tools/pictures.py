"""A database's records as pictures: on one sheet, or a file each."""

import csv
import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels
from caffelite.data.label_map import class_names
from caffelite.db import Record, open_db
from caffelite.errors import DataError, blaming
from caffelite.files import StrPath, explaining_write, new_folder, replacing
from caffelite.text import inert, printable
from caffelite.tools.encoding import encode_image, image_format, to_pillow
from caffelite.tools.inspection import decode, records_of
from caffelite.tools.predict import IMAGE_TYPES
from caffelite.tools.work import in_parallel

_TILE, _GAP, _CAPTION = 112, 8, 18  # pixels


def contact_sheet(source: StrPath, output: StrPath, count: int = 60) -> None:
    """Draw `count` records from all over the database, each above its label."""
    from PIL import Image, ImageDraw, ImageFont

    file_format = image_format(Path(output).suffix)
    with open_db(source) as db, blaming(f"Database {db.source}"):
        if not len(db):
            raise DataError("It has no records")
        # At random, since even steps may meet only one class of a database whose labels cycle.
        places = set(np.random.default_rng(0).choice(len(db), min(count, len(db)), replace=False).tolist())
        entries = list(map(decode, db.lookup([key for place, key in enumerate(db.keys()) if place in places])))

    names, font = class_names(source), ImageFont.load_default(12)
    columns = min(len(entries), math.ceil(math.sqrt(1.6 * len(entries))))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(entries) / columns) * height + _GAP), "white")
    for number, (_, datum, pixels) in enumerate(entries):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        picture = to_pillow(_viewable(pixels))
        zoom = _TILE / max(picture.size)
        size = max(round(zoom * picture.width), 1), max(round(zoom * picture.height), 1)
        tile = picture.resize(size, Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.LANCZOS)
        sheet.paste(tile, (left + (_TILE - tile.width) // 2, top + (_TILE - tile.height) // 2))
        caption = printable(f"{datum.label} {names.get(datum.label, '')}".strip())[:60]
        while font.getlength(caption) > _TILE:
            caption = caption[:-4] + "..."
        ImageDraw.Draw(sheet).text((left + _TILE // 2, top + _TILE + 3), caption, "black", font, anchor="ma")
    with replacing(output) as draft:
        sheet.save(draft, file_format)


def export_images(source: StrPath, folder: StrPath, limit: int | None = None) -> int:
    """Write each record to a new folder as a PNG, with an index.csv that `convert_imageset` reads, and count them."""
    names, count = class_names(source), 0
    with open_db(source) as db, new_folder(folder) as draft, explaining_write(folder), blaming(f"Database {db.source}"):

        def export(numbered: tuple[int, Record]) -> list[object]:
            key, datum, pixels = decode(numbered[1])
            text = key.decode(errors="backslashreplace")
            name = f"{numbered[0]:08d}_{_harmless(text)}".rstrip("_") + ".png"
            (draft / name).write_bytes(encode_image(_viewable(pixels), "png"))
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


def _viewable(pixels: Pixels) -> NDArray[np.uint8]:
    """Floats are stretched from black to white, and channels that are not colours are laid side by side."""
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    return pixels if len(pixels) in (1, 3, 4) else np.hstack(list(pixels))[None]
