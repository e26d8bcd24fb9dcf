"""A database as an endless stream of batches of records, which can be joined at any position."""

from collections.abc import Iterator

from caffelite.data.order import numbered_batches
from caffelite.db import DB, Record
from caffelite.db.index import KeyIndex
from caffelite.errors import DataError


def in_order(db: DB, batch_size: int, position: int = 0) -> Iterator[list[Record]]:
    """Batches in key order, from `position` records into the stream. A batch runs over the end into the start."""
    cursor = db.new_cursor()
    if 0 < (length := cursor.skip(position)) < position:
        cursor.seek_to_first()
        cursor.skip(position % length)
    while True:
        batch = cursor.take(batch_size)
        while len(batch) < batch_size:
            cursor.seek_to_first()
            if not (records := cursor.take(batch_size - len(batch))):
                raise _no_records(db)
            batch += records
        yield batch


def shuffled(db: DB, batch_size: int, position: int = 0, *, key: int) -> Iterator[list[Record]]:
    """Like `in_order`, but each epoch has an order of its own, decided by `key` and the number of records alone."""
    keys = KeyIndex(db.keys())
    if not keys:
        raise _no_records(db)
    for numbers in numbered_batches(len(keys), batch_size, position, key):
        yield db.lookup(keys.take(numbers))


def _no_records(db: DB) -> DataError:
    return DataError(f"Database {db.source} has no records")
