"""Where records go: one new database, or two with a split."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite import rng
from caffelite.data import writing
from caffelite.data.label_map import load_classes, save_classes
from caffelite.db import Record, open_db
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath, describe, explaining_write, together
from caffelite.proto.caffe_pb2 import LabelMap
from caffelite.tools.work import tracked

Target = tuple[StrPath, Iterable[Record]]


@dataclass(frozen=True)
class Split:
    """Send `fraction` of each class to the database `path`."""

    path: StrPath
    fraction: float = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.fraction < 1:
            raise DefinitionError(f"The test fraction must be above 0 and below 1, not {self.fraction}")


def deal(
    labels: ArrayLike, path: StrPath, split: Split | None, shuffle: bool, seed: int
) -> list[tuple[StrPath, NDArray[np.intp]]]:
    """Which items each database gets, in which order. The same labels and seed give the same answer."""
    labels = np.asarray(labels)
    mixed = rng.generator(seed % 2**64).permutation(len(labels))
    order = mixed if shuffle else np.arange(len(labels))
    if split is None:
        return [(path, order)]
    # Evenly spaced picks from the items grouped by class give each class its share, to within one item.
    grouped, count = mixed[np.argsort(labels[mixed], kind="stable")], round(split.fraction * len(labels))
    if not 0 < count < len(labels):
        raise DataError(f"A test fraction of {split.fraction} of {len(labels)} items leaves one database empty")
    held_out = np.isin(order, grouped[(2 * np.arange(count) + 1) * len(labels) // (2 * count)])
    return [(path, order[~held_out]), (split.path, order[held_out])]


def store(targets: Sequence[Target], backend: str, classes: Sequence[str] | LabelMap = ()) -> dict[Path, int]:
    """Write each database, and count its records. None appears under its name until all are written."""
    check_distinct([path for path, _ in targets])
    with together(), ExitStack() as drafts:
        writers = [drafts.enter_context(writing(path, backend)) for path, _ in targets]
        for writer, (path, records) in zip(writers, targets, strict=True):
            for key, value in records:
                writer.put(key, value)
            if not writer.count:
                raise DataError(f"There are no records to write to {describe(path)}")
            with explaining_write(path):
                save_classes(writer.folder, classes)
    return {Path(path): writer.count for writer, (path, _) in zip(writers, targets, strict=True)}


def check_distinct(paths: Sequence[StrPath]) -> None:
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise DefinitionError(f"Each database needs a name of its own, but they are {', '.join(map(str, paths))}")


def copy_database(source: StrPath, target: StrPath, backend: str | None = None) -> dict[Path, int]:
    """Copy every key and value to a new database, by default in the other format."""
    with open_db(source) as db:
        backend = backend or ("leveldb" if db.backend == "lmdb" else "lmdb")
        return store([(target, tracked(db, len(db), "records"))], backend, load_classes(source))
