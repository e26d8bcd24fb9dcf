"""What the commands that write databases share."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from caffelite.cli.flags import Parser
from caffelite.data.label_map import read_labels
from caffelite.datasets import Split
from caffelite.db import BACKENDS
from caffelite.errors import DefinitionError

BACKEND: dict[str, Any] = {"type": str.lower, "choices": BACKENDS}


def add_backend_flag(parser: Parser) -> None:
    parser.flag("backend", "lmdb|leveldb", "the format to write", default="lmdb", **BACKEND)


def add_image_flags(parser: Parser) -> None:
    parser.switch("gray", "store one channel")
    parser.flag("resize_height", "H", "resize to this height", type=int, default=0)
    parser.flag("resize_width", "W", "and this width", type=int, default=0)
    parser.switch("check_size", "stop unless all images have one size")
    parser.switch("encoded", "store image files, not pixels")
    parser.flag("encode_type", "png|jpg", "store image files of this type", default="")


def image_options(flags: Namespace) -> dict[str, Any]:
    """The flags that are fields of an `ImageFormat`."""
    return {name: getattr(flags, name) for name in ("gray", "resize_height", "resize_width", "encoded", "encode_type")}


def add_output_flags(parser: Parser, labels: str = "a class name on each line, the first for label 0") -> None:
    add_backend_flag(parser)
    parser.switch("shuffle", "store the items in a random order", default=None)
    parser.flag("test_db", "DB", "hold out a share of each class in this second database")
    parser.flag("test_fraction", "X", f"that share (default: {Split.fraction})", type=float)
    parser.flag("seed", "N", "decides the order and the split (default: 0)", type=int, default=0)
    parser.flag("labels", "FILE", f"a label map: {labels}")


def output_options(flags: Namespace, read_classes: Callable[[str], list[str]] = read_labels) -> dict[str, Any]:
    if flags.test_fraction is not None and not flags.test_db:
        raise DefinitionError("-test_fraction needs -test_db, the database for that share")
    fraction = Split.fraction if flags.test_fraction is None else flags.test_fraction
    return {
        "backend": flags.backend,
        "shuffle": flags.shuffle,
        "seed": flags.seed,
        "split": Split(flags.test_db, fraction) if flags.test_db else None,
        "classes": read_classes(flags.labels) if flags.labels else (),
    }


def report(counts: Mapping[Path, int]) -> None:
    for path, count in counts.items():
        print(f"Wrote {count:,} record{'s' * (count != 1)} to {path}")
