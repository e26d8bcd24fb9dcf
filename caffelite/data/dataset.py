"""A database as a sequence of (array, label), and the way to write one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from caffelite.caching import cached_property
from caffelite.data.annotated import is_annotated, parse_either
from caffelite.data.datum import Pixels, array_to_datum, decode_datum, parse_datum
from caffelite.data.images import warn_if_cut_short
from caffelite.db import DB, Record, open_db, show_key
from caffelite.db.index import KeyIndex
from caffelite.errors import CaffeError, blaming
from caffelite.files import StrPath, new_folder
from caffelite.proto.caffe_pb2 import Datum

Example = tuple[Pixels, Any]
"""An image and its label, or in a detector's database its `Objects`."""

_COMMIT_BYTES = 8 << 20
_RECORD_BYTES = 200  # what Python needs to hold a record, besides its value


class Dataset(Sequence[Example]):
    """The records in key order. It can be pickled and forked, so PyTorch's DataLoader takes it, with workers too."""

    def __init__(self, path: StrPath, color: bool | None = None) -> None:
        self.path, self.color = Path(path).absolute(), color
        self.db = open_db(path)

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        """Several records at once, which is how a DataLoader asks for a batch."""
        return list(map(self._example, self.db.lookup(self._keys.take(indices))))

    def __iter__(self) -> Iterator[Example]:
        return map(self._example, self.db)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.color)

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r})"

    @cached_property
    def _keys(self) -> KeyIndex:
        return KeyIndex(self.db.keys())

    def _example(self, record: Record) -> Example:
        if is_annotated(record[1]):
            with blaming(place_of(self.db, record[0])):
                datum, objects = parse_either(record[1])
                return np.array(decode_datum(datum, self.color)), datum.label if objects is None else objects
        array, label = decode_record(self.db, record, self.color)
        return np.array(array), label  # writable, as PyTorch wants


def decode_record(db: DB, record: Record, color: bool | None) -> tuple[Pixels, int]:
    try:  # costs nothing, unlike a `with` block
        datum = parse_datum(record[1])
        pixels = decode_datum(datum, color)
    except CaffeError:
        with blaming(place_of(db, record[0])):
            raise
    if datum.encoded:
        warn_if_cut_short(datum.data, place_of(db, record[0]))
    return pixels, datum.label


def place_of(db: DB, key: bytes) -> str:
    return f"Database {db.source}, key {show_key(key)}"


class Writer:
    """Adds records to a database, and commits them a few megabytes at a time."""

    def __init__(self, db: DB, folder: Path) -> None:
        self.folder = folder
        """Where the database is while it is written."""
        self._transaction = db.new_transaction()
        self._waiting = 0
        self.count = 0

    def append(self, array: ArrayLike, label: int | None = None) -> None:
        """Store a (channels, height, width) array under the next number."""
        self.put(b"%010d" % self.count, array_to_datum(array, label))

    def put(self, key: bytes | str, value: Datum | bytes) -> None:
        content = value.SerializeToString() if isinstance(value, Datum) else value
        self._transaction.put(key, content)
        self.count += 1
        self._waiting += len(content) + _RECORD_BYTES
        if self._waiting > _COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        self._transaction.commit()
        self._waiting = 0


@contextmanager
def writing(path: StrPath, backend: str | int | None = None) -> Iterator[Writer]:
    """Make a new database in a hidden folder beside `path`, which takes that name only if the block succeeds."""
    with new_folder(path, "database") as draft, open_db(draft, "new", backend) as db:
        yield (writer := Writer(db, draft))
        writer.commit()
