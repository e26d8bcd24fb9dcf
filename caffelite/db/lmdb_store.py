"""LMDB, through py-lmdb."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from caffelite.db.store import Record, Store, show_key
from caffelite.errors import DataError, FileError, FormatError
from caffelite.files import check_file

if TYPE_CHECKING:
    import lmdb

_LOCK_BYTES = 8192


class LMDBStore(Store):
    name = "LMDB"
    marker = "data.mdb"

    def __init__(self, folder: Path, writable: bool) -> None:
        import lmdb

        file = folder / self.marker
        if not file.exists() and writable:
            # LMDB would map a sparse file here, and on a full disk its first write would kill the process.
            (folder / "lock.mdb").write_bytes(bytes(_LOCK_BYTES))
            self._env = lmdb.open(str(folder), lib_version=0)  # the only format that Caffe reads
            return
        if not (size := file.stat().st_size):  # taken first, since Windows pads a file that is opened for writing
            raise FormatError(f"The LMDB {folder} is truncated: {self.marker} is empty")
        check_file(file)
        # A reader leaves lock.mdb alone. py-lmdb would take it as in use even after its inode has gone to a new file.
        self._env = lmdb.open(str(folder if writable else file), subdir=writable, readonly=not writable, lock=writable)

        # LMDB maps the file unchecked, and touching a page beyond its end would kill the process.
        needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
        if size < needed:
            self.close()
            raise FormatError(f"The LMDB {folder} is truncated: {self.marker} has {size} of {needed} bytes")

    @staticmethod
    @contextmanager
    def explaining(source: str) -> Iterator[None]:
        import lmdb

        try:
            yield
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.VersionMismatchError) as error:
            raise FormatError(f"The LMDB {source} is truncated or corrupt: {error}") from error
        except (lmdb.Error, OSError) as error:
            advice = " Close your own lmdb.Environment on it first." if "already open" in str(error) else ""
            advice += ". Is the disk full?" * ("Input/output error" in str(error))  # its word for a short write
            raise FileError(f"Could not use the LMDB {source}: {error}{advice}") from error

    def count(self) -> int:
        return self._env.stat()["entries"]

    def keys(self, start: bytes, limit: int) -> list[bytes]:
        with self._begin() as transaction, transaction.cursor() as cursor:
            return list(islice(cursor.iternext(values=False), limit)) if cursor.set_range(start) else []

    def records(self, start: bytes, limit: int) -> list[Record]:
        with self._begin() as transaction, transaction.cursor() as cursor:
            return list(islice(cursor, limit)) if cursor.set_range(start) else []

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._begin() as transaction:
            return [transaction.get(key) if key else None for key in keys]

    def write(self, records: Sequence[Record]) -> None:
        import lmdb

        longest = self._env.max_key_size()
        for key, _ in records:
            if not 0 < len(key) <= longest:
                raise DataError(f"LMDB keys have 1 to {longest} bytes, but {show_key(key)} has {len(key)}")
        while True:
            try:
                with self._begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                return
            except lmdb.MapFullError:
                self._env.set_mapsize(2 * self._env.info()["map_size"])

    def close(self) -> None:
        self._env.close()

    def _begin(self, write: bool = False) -> "lmdb.Transaction[bytes]":
        import lmdb

        while True:
            try:
                return self._env.begin(write=write)
            except lmdb.MapResizedError:  # another process has grown the database
                self._env.set_mapsize(0)
