"""A database as an endless stream of batches of records, which can be joined at any position."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import count, islice

from caffelite import rng
from caffelite.db import DB, Record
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
    keys = _PackedKeys(db.keys())
    if not keys:
        raise _no_records(db)
    indices = _shuffled_indices(len(keys), position, key)
    while True:
        yield db.lookup([keys[index] for index in islice(indices, batch_size)])


def _shuffled_indices(length: int, position: int, key: int) -> Iterator[int]:
    first_epoch, offset = divmod(position, length)
    for epoch in count(first_epoch):
        yield from rng.generator(key, epoch).permutation(length)[offset:]
        offset = 0


def _no_records(db: DB) -> DataError:
    return DataError(f"Database {db.source} has no records")


class _PackedKeys:
    """Keys by number, laid end to end: a list of bytes would take some 40 bytes more for each."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._bytes = bytearray()
        self._bounds = array("q", [0])
        for key in keys:
            self._bytes += key
            self._bounds.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self._bytes[self._bounds[index] : self._bounds[index + 1]])
