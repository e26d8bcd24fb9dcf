"""LevelDB, through plyvel."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from caffelite.db.store import Record, Records, Store
from caffelite.errors import FileError, FormatError
from caffelite.extras import require

_PLYVEL = "plyvel_next" if find_spec("plyvel_next") else "plyvel"  # the build for Python 3.12 to 3.14 has its own name


class LevelDBStore(Store):
    name = "LevelDB"
    marker = "CURRENT"

    # LevelDB starts one compaction thread per process and never learns that a fork has lost it. In a child, reading
    # still works, but writing or closing may wait for that thread for ever.
    _home: ClassVar[int | None] = None  # the process that first used the library

    def __init__(self, folder: Path, writable: bool) -> None:
        require(_PLYVEL, "leveldb")
        LevelDBStore._home = LevelDBStore._home or os.getpid()
        if writable and self._home != os.getpid():
            raise FileError(
                f"The LevelDB {folder} cannot be open for writing in a fork of a process that has used LevelDB. "
                "Write it in the parent, or start this process with multiprocessing's 'spawn' method."
            )
        if writable and (folder / self.marker).exists():
            LevelDBStore(
                folder, writable=False
            ).close()  # LevelDB would delete the tables that a damaged MANIFEST omits
        with ExitStack() as cleanup:
            if writable:
                self._db = cleanup.enter_context(self._opened(folder, create=True))
            else:
                files = list(folder.iterdir())
                scratch = cleanup.enter_context(_stand_in(files))
                self._db = cleanup.enter_context(self._opened(scratch))
                self._check_spare([file for file in files if _is_table(file) and not (scratch / file.name).exists()])
            self._cleanup = cleanup.pop_all()
        self._writable = writable
        self._count: int | None = None

    @staticmethod
    @contextmanager
    def explaining(source: str) -> Iterator[None]:
        plyvel = require(_PLYVEL, "leveldb")
        try:
            yield
        except (plyvel.Error, OSError) as error:
            detail = os.fsdecode(error.args[0]) if error.args and isinstance(error.args[0], bytes) else error
            if isinstance(error, plyvel.CorruptionError):
                raise FormatError(f"The LevelDB {source} is truncated or corrupt: {detail}") from error
            raise FileError(f"Could not use the LevelDB {source}: {detail}") from error

    def count(self) -> int:
        if self._count is None:  # LevelDB does not know
            self._count = sum(1 for _ in _walk(self._db, b""))
        return self._count

    def keys(self, start: bytes, limit: int) -> list[bytes]:
        return [place.key() for place in islice(_walk(self._db, start), limit)]

    def records(self, start: bytes, limit: int) -> Records:
        return Records.of([place.item() for place in islice(_walk(self._db, start), limit)])

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._db.get(key, verify_checksums=True) for key in keys]

    def write(self, records: Sequence[Record]) -> None:
        self._count = None
        with self._db.write_batch(transaction=True, sync=True) as batch:
            for key, value in records:
                batch.put(key, value)

    def close(self) -> None:
        with self._cleanup:
            if self._writable and self._home == os.getpid():
                # The latest records are only in a *.log file, which is easily lost: Git is often told to ignore such.
                # Any compaction first moves them to a table, and one of an empty range does little else.
                self._db.compact_range(start=b"", stop=b"")

    def disown(self) -> None:
        _never_free(self)

    @contextmanager
    def _opened(self, folder: Path, create: bool = False) -> Iterator[Any]:
        db = require(_PLYVEL, "leveldb").DB(
            os.fsencode(folder), create_if_missing=create, paranoid_checks=True, max_open_files=100
        )
        try:
            yield db
        finally:
            if self._home == os.getpid():
                db.close()
            else:
                _never_free(db)

    def _check_spare(self, tables: list[Path]) -> None:
        """The tables that the MANIFEST does not name must hold no key that the database lacks.

        A compaction that was cut short leaves such tables. But LevelDB also drops a damaged end of its MANIFEST in
        silence, and with it the tables that were named there.
        """
        plyvel = require(_PLYVEL, "leveldb")
        for table in tables:
            with _stand_in([table]) as scratch:
                plyvel.repair_db(str(scratch))  # makes a MANIFEST for it, if it is whole
                with self._opened(scratch) as spare:
                    lacking = sum(self._db.get(place.key()) is None for place in _walk(spare, b""))
            if lacking:
                raise plyvel.CorruptionError(
                    f"its MANIFEST does not name {table.name}, which has {lacking:,} records that no other file has. "
                    "plyvel.repair_db makes a new MANIFEST. To do without those records, delete that table."
                )


def _walk(db: Any, start: bytes) -> Iterator[Any]:
    """A raw iterator at each record in turn. plyvel's ordinary one takes an unreadable table for the end."""
    with closing(db.raw_iterator(verify_checksums=True)) as place:
        place.seek(start)
        while place.valid():
            yield place
            place.next()


def _is_table(file: Path) -> bool:
    return file.suffix in (".ldb", ".sst")


@contextmanager
def _stand_in(files: list[Path]) -> Iterator[Path]:
    """A scratch database with these files, since LevelDB locks and rewrites whatever it opens.

    Tables, which are nearly all of the bytes, are never modified and so are only linked.
    """
    scratch = Path(tempfile.mkdtemp(prefix="caffelite-leveldb-"))
    try:
        for file in files:
            if _is_table(file):
                _link(scratch / file.name, file)
            elif file.suffix == ".log" or file.name.startswith(("CURRENT", "MANIFEST-")):
                shutil.copyfile(file, scratch / file.name)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _link(name: Path, table: Path) -> None:
    """On Windows, a symbolic link takes a privilege, and a hard one cannot reach another drive."""
    try:
        (name.hardlink_to if os.name == "nt" else name.symlink_to)(table)
    except OSError:
        shutil.copyfile(table, name)


def _never_free(thing: object) -> None:
    """Keep destructors from running, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
