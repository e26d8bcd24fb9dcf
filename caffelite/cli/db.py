"""Look into a database, check it, export its images or copy it.

examples:
  caffelite db inspect test_lmdb             # count its records, shapes, and labels or boxes
  caffelite db check test_lmdb               # decode every record, and name the damaged ones
  caffelite db sheet test_lmdb sheet.png     # draw a sample of its images with their labels or boxes
  caffelite db sheet pairs.txt sheet.png     # or of a list of images, with their masks over them
  caffelite db export test_lmdb pictures     # write a PNG for each record, and an index.csv
  caffelite db copy test_lmdb test_leveldb   # copy it, by default to the other format
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caffelite import datasets
from caffelite.cli.converting import BACKEND, report
from caffelite.cli.flags import Parser, positive
from caffelite.errors import DataError, DefinitionError
from caffelite.text import printable

_OUTPUTS = {"inspect": None, "check": None, "sheet": "an image file", "export": "a folder", "copy": "a database"}
_LISTS = ".txt", ".lst"
_MOST_SHOWN = 5  # shapes
_BAR = 30  # characters


def configure(parser: Parser) -> None:
    parser.add_argument("action", choices=_OUTPUTS)
    parser.add_argument("database", metavar="DB", help="an LMDB or a LevelDB, which is only read")
    parser.add_argument("output", metavar="OUT", nargs="?", help="what sheet, export or copy makes")
    parser.flag(
        "limit", "N", "how many records to inspect, export or draw (default: all; 60 on a sheet)", type=positive
    )
    parser.flag("backend", "lmdb|leveldb", "the format of a copy", **BACKEND)
    parser.flag("root_folder", "FOLDER", "where the names in a list of images with masks start from", default="")


def run(flags: Namespace) -> None:
    if bool(needed := _OUTPUTS[flags.action]) != bool(flags.output):
        raise DefinitionError(
            f"After the database, `db {flags.action}` takes {f'{needed} to make' if needed else 'nothing'}"
        )
    if flags.limit and flags.action in ("check", "copy"):
        raise DefinitionError(f"`db {flags.action}` covers every record, and takes no -limit")
    match flags.action:
        case "inspect":
            _describe(datasets.survey(flags.database, flags.limit))
        case "check":
            _judge(datasets.survey(flags.database), flags.database)
        case "sheet" if Path(flags.database).suffix.lower() in _LISTS and not Path(flags.database).is_dir():
            datasets.pair_sheet(flags.database, flags.output, flags.limit or 60, flags.root_folder)
            print(f"Wrote {flags.output}")
        case "sheet":
            datasets.contact_sheet(flags.database, flags.output, flags.limit or 60)
            print(f"Wrote {flags.output}")
        case "export":
            report({flags.output: datasets.export_images(flags.database, flags.output, flags.limit)})
        case "copy":
            report(datasets.copy_database(flags.database, flags.output, flags.backend))


def _describe(found: datasets.Survey) -> None:
    read = found.kinds.total() + len(found.problems)
    print(f"Format   {found.backend}")
    print(f"Records  {found.records:,}" + f", of which these are the first {read:,}" * (read < found.records))
    print(f"Stored   {_commonest(found.kinds)}\nShapes   {_shapes(found)}")
    if found.problems:
        print(f"Damaged  {len(found.problems):,}, which `caffelite db check` lists")
    if found.pixels:
        print(f"Classes  {len(found.pixels):,}, with so many pixels each")
        _chart(found.pixels, found.classes)
    elif found.labels or not found.boxes_per_image:
        print(f"Labels   {len(found.labels):,}")
        _chart(found.labels, found.classes)
    if per_image := found.boxes_per_image:
        print(f"Boxes    {found.boxes.total():,}, of which {found.difficult.total():,} are difficult")
        print(
            f"         {min(per_image):,} to {max(per_image):,} in an image"
            + f"; {per_image[0]:,} without any" * (0 in per_image)
        )
        print(f"Classes  {len(found.boxes):,}, for a num_classes of {max([0, *found.classes, *found.boxes]) + 1:,}")
        _chart({label: 0 for label in found.classes if label} | found.boxes, found.classes)


def _chart(counts: Mapping[int, int], classes: Mapping[int, str]) -> None:
    names = {label: printable(classes.get(label, "")) for label in counts}
    width, most = max(map(len, names.values()), default=0), max([1, *counts.values()])
    for label, count in sorted(counts.items()):
        print(
            f"{label:7}  {names[label]:{width}} {count:9,}  {'#' * max(_BAR * count // most, min(count, 1))}".rstrip()
        )


def _judge(found: datasets.Survey, name: str) -> None:
    if found.problems:
        print(*found.problems, sep="\n")
        raise DataError(f"{len(found.problems):,} of the {found.records:,} records of {name} cannot be used")
    print(f"All {found.records:,} records are sound. Shapes: {_shapes(found)}")


def _shapes(found: datasets.Survey) -> str:
    return _commonest(Counter({"x".join(map(str, shape)): count for shape, count in found.shapes.items()}))


def _commonest(counts: Counter[Any]) -> str:
    listed = ", ".join(f"{value} ({count:,})" for value, count in counts.most_common(_MOST_SHOWN))
    return listed + f" and {len(counts) - _MOST_SHOWN:,} more" * (len(counts) > _MOST_SHOWN)
