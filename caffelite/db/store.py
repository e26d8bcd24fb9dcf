"""What a database library has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, NamedTuple

Record = tuple[bytes, bytes]


def show_key(key: bytes) -> str:
    """A key for a message, in quotes."""
    return repr(key.decode(errors="backslashreplace"))


class Tally(NamedTuple):
    """How many records a database says it has."""

    records: int
    commit: int  # changes whenever they do


class Store(ABC):
    """One native handle on a database.

    No call leaves a cursor or a transaction open, and a position is just a key. So between any two calls the handle
    can be grown, reopened or left behind by a fork without its users noticing.
    """

    name: ClassVar[str]
    marker: ClassVar[str]  # the file by which a folder is known to hold this format

    @abstractmethod
    def __init__(self, folder: Path, writable: bool) -> None:
        """Open the database. If `writable`, make it where there is none; if not, change none of its data."""

    @staticmethod
    @abstractmethod
    def explaining(source: str) -> AbstractContextManager[None]:
        """Turn the library's exceptions into ours."""

    @abstractmethod
    def count(self) -> int: ...

    def tally(self) -> Tally | None:
        """None if the format keeps no count."""
        return None

    @abstractmethod
    def keys(self, start: bytes, limit: int) -> list[bytes]:
        """The first keys that are not below `start`: at most `limit`, and none only if there is none."""

    @abstractmethod
    def records(self, start: bytes, limit: int) -> list[Record]:
        """Those keys with their values."""

    @abstractmethod
    def values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The values of the keys, or of the first few of them."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """Store all of the records or none."""

    @abstractmethod
    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child, let go of the parent's handle without disturbing the parent."""
        self.close()
