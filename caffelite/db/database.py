"""Caffe's DB, Cursor and Transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from pathlib import Path
from typing import Literal, Self, TypeVar, get_args

from caffelite.db.connection import Connection
from caffelite.db.leveldb_store import LevelDBStore
from caffelite.db.lmdb_store import LMDBStore
from caffelite.db.store import Record, Records, Store, Tally, show_key
from caffelite.errors import DataError, DefinitionError, FileError, FormatError, did_you_mean
from caffelite.files import StrPath, as_path, describe

Stretch = TypeVar("Stretch", Records, list[bytes])
"""Records that follow one another, or their keys."""
Mode = Literal["read", "write", "new"]

_STORES: dict[str, type[Store]] = {"lmdb": LMDBStore, "leveldb": LevelDBStore}
_NUMBERED = ("leveldb", "lmdb")  # DataParameter.DB
BACKENDS = tuple(_STORES)

# How many to fetch in one native call. Records may be whole images.
_KEYS_AT_ONCE = 4096
_RECORDS_AT_ONCE = 64
_NO_RECORDS = Records.of([])


class DB:
    """Values under keys, in the bytewise order of the keys. Any number of DBs and threads may use one database."""

    def __init__(self, backend: str | int | None = None) -> None:
        self.backend = None if backend is None else _backend_name(backend)
        self.source = ""
        self.mode: Mode = "read"
        self._connection: Connection | None = None

    def open(self, source: StrPath, mode: Mode = "read") -> Self:
        """Open the folder `source`. "read" changes no data, "new" makes a database, "write" makes or extends one."""
        if mode not in get_args(Mode):
            raise DefinitionError(f"Unknown mode {mode!r}: a database opens as 'read', 'write' or 'new'")
        self.close()
        self.source, self.mode = describe(source), mode
        try:
            self.backend = self._prepare(as_path(source))
        except OSError as error:
            raise FileError(f"Could not open database {self.source}: {error.strerror}") from error
        self._connection = Connection.join(self, _STORES[self.backend], as_path(source), writes=mode != "read")
        try:
            with self._store():
                return self
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.leave(self)

    def new_cursor(self) -> "Cursor":
        return Cursor(self)

    def new_transaction(self) -> "Transaction":
        return Transaction(self)

    def keys(self) -> Iterator[bytes]:
        cursor = self.new_cursor()
        while keys := cursor.take_keys(_KEYS_AT_ONCE):
            yield from keys

    def lookup(self, keys: Sequence[bytes]) -> list[Record]:
        """The records of these keys, in the order given."""
        values: list[bytes | None] = []
        with self._store() as store:
            while len(values) < len(keys):
                values += store.values(keys[len(values) :])
        records = []
        for key, value in zip(keys, values, strict=True):
            if value is None:
                raise DataError(f"Database {self.source} has no key {show_key(key)}")
            records.append((key, value))
        return records

    def __iter__(self) -> Iterator[Record]:
        cursor = self.new_cursor()
        while records := cursor.take(_RECORDS_AT_ONCE):
            yield from records

    def __len__(self) -> int:
        """The number of records. A LevelDB has to be read through to find it."""
        with self._store() as store:
            return store.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._connection is None else f"{self.source}, {self.mode}"
        return f"<DB {self.backend}: {state}>"

    def _prepare(self, folder: Path) -> str:
        """Check that the folder suits the mode and the backend, make it if need be, and name its backend."""
        if self.mode == "new" and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise FileError(f"Could not make a new database: {self.source} already exists")
        if folder.is_file():
            raise FormatError(f"{self.source} is a file, but a database is a folder that holds data.mdb or CURRENT")
        found = [name for name, kind in _STORES.items() if (folder / kind.marker).exists()]
        if found and self.backend and self.backend not in found:
            real, stated = _STORES[found[0]].name, _STORES[self.backend].name
            raise FormatError(f"Database {self.source} is in {real} format, not {stated}")
        if not found and self.mode == "read":
            if not folder.exists():
                raise FileError(f"Database {self.source} does not exist")
            raise FormatError(f"{self.source} is not a database: it holds no data.mdb (LMDB) or CURRENT (LevelDB)")
        if not found:
            folder.mkdir(parents=True, exist_ok=True)
        return self.backend or (found[0] if found else "lmdb")

    def _store(self) -> AbstractContextManager[Store]:
        if self._connection is None:
            raise FileError(f"Database {self.source} is closed" if self.source else "The database has not been opened")
        return self._connection.store()


class Cursor:
    """A place among the records, at first the start. It has Caffe's verbs, and faster ones that move in strides."""

    def __init__(self, db: DB) -> None:
        self._db = db
        self.seek_to_first()

    def seek_to_first(self) -> None:
        self.seek(b"")

    def seek(self, key: bytes | str) -> None:
        """Go to the first record whose key is not below this one."""
        self._start = _as_bytes(key)
        self._current: Record | None = None
        self._passed = None if self._start else 0  # how many records lie before this place, if that is known
        self._tally: Tally | None = None  # at the time when the first record was passed

    def valid(self) -> bool:
        """Whether there is a record here, and not the end."""
        return self._peek() is not None

    def key(self) -> bytes:
        return self._record()[0]

    def value(self) -> bytes:
        return self._record()[1]

    def next(self) -> None:
        self._record()  # which must exist
        self.take_keys(1)

    def take(self, limit: int) -> list[Record]:
        """Read `limit` records, or as many as are left, and move past them."""
        return list(self.take_in_place(limit))

    def take_in_place(self, limit: int) -> Records:
        """Like `take`, without copying each value out of its page."""
        with self._db._store() as store:
            return self._advance(store, store.records, _NO_RECORDS, limit)

    def take_keys(self, limit: int) -> list[bytes]:
        """Like `take`, without the values."""
        with self._db._store() as store:
            return self._advance(store, store.keys, list[bytes](), limit)

    def skip(self, limit: int) -> int:
        """Move past `limit` records, or as many as are left, and say how many that was."""
        skipped = 0
        while keys := self.take_keys(min(limit - skipped, _KEYS_AT_ONCE)):
            skipped += len(keys)
        return skipped

    def _advance(self, store: Store, read: Callable[[bytes, int], Stretch], items: Stretch, limit: int) -> Stretch:
        if self._passed == 0:
            self._tally = store.tally()
        start = self._start
        while len(items) < limit and (more := read(start, limit - len(items))):
            key = more.keys.item(-1) if isinstance(more, Records) else more[-1]
            if key < start:  # going on would go round in circles
                raise FormatError(f"Database {self._db.source} is corrupt: key {show_key(key)} is out of order")
            start = key + b"\0"  # the least key above it
            items += more
        if self._passed is not None:
            if len(items) < limit:
                self._check_count(store, self._passed + len(items))
            self._passed += len(items)
        self._start, self._current = start, None
        return items

    def _check_count(self, store: Store, found: int) -> None:
        """Having come from the start to the end, with no commit meanwhile, a cursor must have met every record."""
        if (tally := store.tally()) and tally == self._tally and found != tally.records:
            raise FormatError(
                f"Database {self._db.source} is corrupt: it counts {tally.records:,} records, but holds {found:,}"
            )

    def _peek(self) -> Record | None:
        if self._current is None:
            self._current = next(iter(copy(self).take(1)), None)
        return self._current

    def _record(self) -> Record:
        if (record := self._peek()) is None:
            raise DataError(f"The cursor is past the last record of database {self._db.source}")
        return record


class Transaction:
    """Records that reach the database together at `commit`, or never. A `with` block commits unless it raises."""

    def __init__(self, db: DB) -> None:
        self._db = db
        self._records: list[Record] = []
        self._check_writable()

    def put(self, key: bytes | str, value: bytes | str) -> None:
        self._records.append((_as_bytes(key), _as_bytes(value)))

    def commit(self) -> None:
        """Store what was put since the last commit. The transaction can then be used again."""
        self._check_writable()
        with self._db._store() as store:
            store.write(self._records)
        self._records = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.commit()
        self._records = []

    def _check_writable(self) -> None:
        if self._db.mode == "read":
            raise FileError(f"Database {self._db.source} is not open for writing")


def get_db(backend: str | int | None = None) -> DB:
    """A database yet to be opened. `backend` is "lmdb", "leveldb" or a `DataParameter.DB`.

    Without one, `open` detects the format of an existing database and makes a new one as LMDB.
    """
    return DB(backend)


def open_db(source: StrPath, mode: Mode = "read", backend: str | int | None = None) -> DB:
    """Short for `get_db(backend).open(source, mode)`."""
    return get_db(backend).open(source, mode)


def _backend_name(backend: str | int) -> str:
    name = dict(enumerate(_NUMBERED)).get(backend, "") if isinstance(backend, int) else backend.lower()
    if name not in _STORES:
        raise DefinitionError(f"Unknown backend {backend!r}: it is 'lmdb' or 'leveldb'.{did_you_mean(name, _STORES)}")
    return name


def _as_bytes(text: bytes | str) -> bytes:
    if isinstance(text, bytes):
        return text
    return text.encode() if isinstance(text, str) else memoryview(text).tobytes()  # bytes(3) would be three zeros
