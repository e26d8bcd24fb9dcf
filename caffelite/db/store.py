"""What a database library has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

Record = tuple[bytes, bytes]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Pieces:
    """Byte strings left where they were read: number n is `sizes[n]` bytes of `holders[homes[n]]`, from `starts[n]`."""

    holders: list[bytes]
    homes: Integers
    starts: Integers
    sizes: Integers

    @staticmethod
    def of(strings: list[bytes]) -> "Pieces":
        count = len(strings)
        sizes = np.fromiter(map(len, strings), np.int64, count)
        return Pieces(strings, np.arange(count), np.zeros(count, np.int64), sizes)

    @staticmethod
    def within(holder: bytes, starts: Integers, sizes: Integers) -> "Pieces":
        return Pieces([holder], np.zeros(len(sizes), np.int64), starts, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def item(self, number: int) -> bytes:
        start = self.starts.item(number)
        return self.holders[self.homes.item(number)][start : start + self.sizes.item(number)]

    def __getitem__(self, part: slice | Integers) -> "Pieces":
        return Pieces(self.holders, self.homes[part], self.starts[part], self.sizes[part])

    def __add__(self, other: "Pieces") -> "Pieces":
        homes = np.concatenate([self.homes, other.homes + len(self.holders)])
        starts, sizes = np.concatenate([self.starts, other.starts]), np.concatenate([self.sizes, other.sizes])
        return Pieces(self.holders + other.holders, homes, starts, sizes)

    def __iter__(self) -> Iterator[bytes]:
        places = zip(self.homes.tolist(), self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return iter([self.holders[home][start:end] for home, start, end in places])


@dataclass(frozen=True)
class Records:
    """Many records without a Python object for each key and value. Iterating makes those."""

    keys: Pieces
    values: Pieces

    @staticmethod
    def of(records: Sequence[Record]) -> "Records":
        return Records(Pieces.of([key for key, _ in records]), Pieces.of([value for _, value in records]))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> "Records":
        return Records(self.keys[part], self.values[part])

    def __add__(self, other: "Records") -> "Records":
        return Records(self.keys + other.keys, self.values + other.values) if self else other

    def __iter__(self) -> Iterator[Record]:
        return zip(self.keys, self.values, strict=True)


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
    def records(self, start: bytes, limit: int) -> Records:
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
