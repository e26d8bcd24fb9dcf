"""A database as an endless stream of batches of records, which can be joined at any position."""

from collections.abc import Callable, Iterator

from caffelite.data.order import numbered_batches
from caffelite.db import DB
from caffelite.db.database import Stretch
from caffelite.db.index import KeyIndex
from caffelite.db.store import Records
from caffelite.device import Share
from caffelite.errors import DataError

_ALL = Share()


def in_order(db: DB, batch_size: int, position: int = 0, share: Share = _ALL) -> Iterator[Records]:
    """Batches in key order, from `position` records into the stream. A batch runs over the end into the start.

    Of each batch, only the records of the `share` are read.
    """
    cursor = db.new_cursor()
    if 0 < (length := cursor.skip(position)) < position:
        cursor.seek_to_first()
        cursor.skip(position % length)

    def next_batch(take: Callable[[int], Stretch]) -> Stretch:
        batch = take(batch_size)
        while len(batch) < batch_size:
            cursor.seek_to_first()
            if not (more := take(batch_size - len(batch))):
                raise _no_records(db)
            batch += more
        return batch

    while True:
        if share == _ALL:
            yield next_batch(cursor.take_in_place)
        else:
            yield Records.of(db.lookup(share.of(next_batch(cursor.take_keys))))


def shuffled(db: DB, batch_size: int, position: int = 0, share: Share = _ALL, *, key: int) -> Iterator[Records]:
    """Like `in_order`, but each epoch has an order of its own, decided by `key` and the number of records alone."""
    keys = KeyIndex(db.keys())
    if not keys:
        raise _no_records(db)
    for numbers in numbered_batches(len(keys), batch_size, position, key):
        yield Records.of(db.lookup(keys.take(share.of(numbers))))


def _no_records(db: DB) -> DataError:
    return DataError(f"Database {db.source} has no records")
