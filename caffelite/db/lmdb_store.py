"""LMDB. py-lmdb writes it and keeps its lock, and `lmdb_tree` reads it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from caffelite.db.lmdb_file import DamageError, DataFile
from caffelite.db.lmdb_tree import Snapshot
from caffelite.db.store import Record, Records, Store, Tally, show_key
from caffelite.errors import DataError, FileError, FormatError
from caffelite.files import check_file

T = TypeVar("T")

_LOCK_BYTES = 8192
_ATTEMPTS = 10_000


class LMDBStore(Store):
    name = "LMDB"
    marker = "data.mdb"

    def __init__(self, folder: Path, writable: bool) -> None:
        import lmdb

        self._folder = folder
        self._writer: lmdb.Environment | None = None
        self._snapshot: Snapshot | None = None
        self._is_new = writable and not (folder / self.marker).exists()
        with ExitStack() as cleanup:
            if self._is_new:
                # LMDB would map a sparse file here, and on a full disk its first write would kill the process.
                (folder / "lock.mdb").write_bytes(bytes(_LOCK_BYTES))
                self._writer = cleanup.enter_context(lmdb.open(os.fsencode(folder), lib_version=0))  # Caffe's format
            check_file(folder / self.marker)
            self._file = DataFile(cleanup.enter_context((folder / self.marker).open("rb", buffering=0)))
            self._read(lambda snapshot, _: snapshot.check_length())
            if writable and not self._is_new:
                self._read(lambda snapshot, _: snapshot.free_pages())  # py-lmdb would not survive damage there
                self._writer = cleanup.enter_context(lmdb.open(os.fsencode(folder)))
            self._cleanup = cleanup.pop_all()

    @staticmethod
    @contextmanager
    def explaining(source: str) -> Iterator[None]:
        import lmdb

        try:
            yield
        except (DamageError, lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise FormatError(f"The LMDB {source} is truncated or corrupt: {error}") from error
        except (lmdb.Error, OSError) as error:
            advice = " Close your own lmdb.Environment on it first." if "already open" in str(error) else ""
            advice += ". Is the disk full?" * ("Input/output error" in str(error))  # its word for a short write
            raise FileError(f"Could not use the LMDB {source}: {error}{advice}") from error

    def count(self) -> int:
        return self.tally().records

    def tally(self) -> Tally:
        meta = self._file.latest()
        return Tally(meta.records, meta.commit)

    def keys(self, start: bytes, limit: int) -> list[bytes]:
        def read(snapshot: Snapshot, count: int) -> list[bytes]:
            if (found := snapshot.scan(start, count)) is None:
                return []
            leaves, nodes = found
            keys: list[bytes] = leaves.keys[nodes].tolist()
            return keys

        return self._read(read, limit)

    def records(self, start: bytes, limit: int) -> Records:
        def read(snapshot: Snapshot, count: int) -> Records:
            if (found := snapshot.scan(start, count)) is None:
                return Records.of([])
            leaves, nodes = found
            return Records(leaves.keys_in_place[nodes], leaves.values(nodes))

        return self._read(read, limit)

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._read(lambda snapshot, count: snapshot.get(keys[:count]), len(keys))

    def write(self, records: Sequence[Record]) -> None:
        import lmdb

        assert self._writer is not None
        longest = self._writer.max_key_size()
        for key, _ in records:
            if not 0 < len(key) <= longest:
                raise DataError(f"LMDB keys have 1 to {longest} bytes, but {show_key(key)} has {len(key)}")
        if not self._is_new:  # check the pages that py-lmdb is about to trust
            keys = [key for key, _ in records]
            self._read(lambda snapshot, count: snapshot.check_paths(keys[:count]), len(keys))
        self._writer.reader_check()  # a reader that was killed would keep old pages from being reused
        while True:
            try:
                with self._writer.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                self._writer.set_mapsize(2 * self._writer.info()["map_size"])
            except lmdb.MapResizedError:  # another process has grown the database
                self._writer.set_mapsize(0)

    def close(self) -> None:
        self._cleanup.close()

    def _read(self, read: Callable[[Snapshot, int], T], count: int = 1) -> T:
        """What `read` finds in the latest snapshot, given how many records to read: `count`, or beside a writer fewer.

        A writer leaves a snapshot's pages alone until it has made two more commits. So most reads need no lock, and
        leave lock.mdb as it is. One that was overtaken is done again with the lock, and shorter in case there is none.
        """
        with suppress(_OvertakenError):
            return self._attempt(read, count, lambda: False)
        for _ in range(_ATTEMPTS):
            count = (count + 1) // 2
            with self._lock() as is_honored, suppress(_OvertakenError):
                return self._attempt(read, count, is_honored)
        raise FileError(f"The LMDB {self._folder} changes too fast to be read without a lock.mdb that can be written")

    def _attempt(self, read: Callable[[Snapshot, int], T], count: int, is_locked: Callable[[], bool]) -> T:
        meta = self._file.latest()
        if self._snapshot is None or self._snapshot.meta != meta:
            self._snapshot = Snapshot(self._file, meta)

        def check_not_overtaken() -> None:
            if self._file.latest().commit > meta.commit + 1 and not is_locked():
                raise _OvertakenError

        try:
            found = read(self._snapshot, count)
        except DamageError:  # which is also how reused pages look
            check_not_overtaken()
            raise
        check_not_overtaken()
        return found

    @contextmanager
    def _lock(self) -> Iterator[Callable[[], bool]]:
        """Take a slot in lock.mdb's table of readers, if there is one to be had.

        The function that this gives says whether the writer has been using that table, and so has spared our pages.
        """
        import lmdb

        def is_honored() -> bool:
            if environment is not None and reader is not None:
                with suppress(lmdb.Error), environment.begin() as later:
                    return later.id() > reader.id()
            return False

        environment, reader = self._writer, None
        with ExitStack() as held:
            with suppress(lmdb.Error):  # the table is full, or the script has a handle of its own
                if environment is None and os.access(self._folder / "lock.mdb", os.W_OK):
                    environment = held.enter_context(lmdb.open(os.fsencode(self._folder), readonly=True, map_size=0))
                if environment is not None:
                    reader = held.enter_context(environment.begin())
            yield is_honored


class _OvertakenError(Exception):
    """A writer may have reused pages while they were read."""
