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

from caffelite.db.store import Record, Store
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
        plyvel = require(_PLYVEL, "leveldb")
        LevelDBStore._home = LevelDBStore._home or os.getpid()
        if writable and self._home != os.getpid():
            raise FileError(
                f"The LevelDB {folder} cannot be open for writing in a fork of a process that has used LevelDB. "
                "Write it in the parent, or start this process with multiprocessing's 'spawn' method."
            )
        with ExitStack() as cleanup:
            if not writable:
                folder = cleanup.enter_context(_stand_in(folder))
            self._db = plyvel.DB(str(folder), create_if_missing=writable, paranoid_checks=True, max_open_files=100)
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
            self._count = sum(1 for _ in self._walk(b""))
        return self._count

    def keys(self, start: bytes, limit: int) -> list[bytes]:
        return [place.key() for place in islice(self._walk(start), limit)]

    def records(self, start: bytes, limit: int) -> list[Record]:
        return [place.item() for place in islice(self._walk(start), limit)]

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._db.get(key, verify_checksums=True) for key in keys]

    def write(self, records: Sequence[Record]) -> None:
        self._count = None
        with self._db.write_batch(transaction=True, sync=True) as batch:
            for key, value in records:
                batch.put(key, value)

    def close(self) -> None:
        with self._cleanup:
            if self._home != os.getpid():
                _never_free(self._db)
                return
            if self._writable:
                # The latest records are only in a *.log file, which is easily lost: Git is often told to ignore such.
                # Any compaction first moves them to a table, and one of an empty range does little else.
                self._db.compact_range(start=b"", stop=b"")
            self._db.close()

    def disown(self) -> None:
        _never_free(self)

    def _walk(self, start: bytes) -> Iterator[Any]:
        """A raw iterator at each record in turn. plyvel's ordinary one takes an unreadable table for the end."""
        with closing(self._db.raw_iterator(verify_checksums=True)) as place:
            place.seek(start)
            while place.valid():
                yield place
                place.next()


@contextmanager
def _stand_in(folder: Path) -> Iterator[Path]:
    """A scratch database with the same records, since LevelDB locks and rewrites whatever it opens.

    Tables, which are nearly all of the bytes, are never modified and so are only linked.
    """
    scratch = Path(tempfile.mkdtemp(prefix="caffelite-leveldb-"))
    try:
        for file in folder.iterdir():
            if file.suffix in (".ldb", ".sst"):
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
