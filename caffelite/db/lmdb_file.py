"""Reading data.mdb, with every page checked.

LMDB's own library maps the file and trusts it, so a damaged page kills the process or hides records. Here the file is
read, not mapped, and whatever is wrong with it is a `DamageError`.

The file is an array of pages. The first two are meta pages, which commits write in turn. Each names the roots of two
B-trees: one of the records, and one of the pages that are free.
"""

import os
import struct
from functools import partial
from io import FileIO
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from caffelite.db.store import Integers, Pieces

_MAGIC = struct.pack("=I", 0xBEEFC0DE)
BRANCH, LEAF, _OVERFLOW, _META = 1, 2, 4, 8  # the kinds of page
_PAGE_SIZES = [2**bits for bits in range(8, 17)]
_MOST_PAGES = 2**46  # so that no place in the file is too large for an int64
_META_FIELDS = struct.Struct("=4s20x I2xH32xQ 4xHH8xQ8xQQ QQ")  # the magic number, and `Meta`


class DamageError(Exception):
    """The file is not what LMDB would have written."""


class Format(NamedTuple):
    """What differs between the files of LMDB 0.9 and 1.0."""

    header: np.dtype[np.void]  # of a page: its number, its kind, and where its offsets of nodes end
    origin: int  # where in a page those offsets count from
    odd_key_padding: int


def _header(size: int) -> np.dtype[np.void]:
    return np.dtype([("number", "i8"), ("", f"V{size - 14}"), ("kind", "u2"), ("end", "u2"), ("", "V2")])


_FORMATS = {1: Format(_header(16), 0, 0), 3: Format(_header(24), 24, 1)}  # by version


class Meta(NamedTuple):
    """The state of the database after a commit."""

    page_size: int
    free_depth: int
    free_root: int
    flags: int
    depth: int  # the levels of the tree, its leaves included
    leaves: int
    records: int
    root: int
    last_page: int
    commit: int  # its number


class DataFile:
    """The pages of a data.mdb. A writer may be at work on it."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._pread = partial(os.pread, file.fileno()) if hasattr(os, "pread") else partial(_seek_and_read, file)
        if not self.size():
            raise DamageError("data.mdb is empty")
        for version, known in _FORMATS.items():
            if self.read(known.header.itemsize, 8) == _MAGIC + struct.pack("=I", version):
                self.format = known
                break
        else:
            raise DamageError("data.mdb does not start as the file of a 64-bit LMDB does")
        self.page_size = self._meta(self.read(0, 256), 0).page_size
        self._head = b""  # both meta pages, as they were last read
        self._latest: Meta | None = None

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read(self, start: int, size: int) -> bytes:
        if len(content := self._pread(size, start)) < size:
            raise self._too_short(start + size)
        return content

    def read_each(self, starts: Integers, sizes: Integers) -> list[bytes]:
        pieces = list(map(self._pread, sizes.tolist(), starts.tolist()))
        if sum(map(len, pieces)) < sizes.sum():
            raise self._too_short((starts + sizes).max())
        return pieces

    def pages(self, numbers: Integers) -> tuple[bytes, Integers]:
        """Bytes that hold these pages, and where each starts in them. Pages that lie close are read in one call."""
        first, last, size = int(numbers.min()), int(numbers.max()), self.page_size
        if last - first < 2 * len(numbers):
            return self.read(first * size, (last + 1 - first) * size), (numbers - first) * size
        is_edge = np.ones(len(numbers) + 1, bool)
        is_edge[1:-1] = numbers[1:] != numbers[:-1] + 1
        (edges,) = is_edge.nonzero()
        firsts, counts = numbers[edges[:-1]], edges[1:] - edges[:-1]
        return b"".join(self.read_each(firsts * size, counts * size)), np.arange(len(numbers)) * size

    def values(self, starts: Integers, sizes: Integers) -> Pieces:
        """Read the values that start here. One with overflow pages follows the first one's header, which is checked."""
        header = self.format.header.itemsize
        pages, offsets = np.divmod(starts, self.page_size)
        overflows = offsets == header
        if overflows.any():
            if overflows.all() and header + sizes.max() <= self.page_size:  # each is read together with its header
                content, bases = self.pages(pages)
                self._check_overflow(pages, items_at(content, bases, self.format.header))
                return Pieces.within(content, bases + header, sizes)
            headers = self.read_each(starts[overflows] - header, offsets[overflows])
            self._check_overflow(pages[overflows], np.frombuffer(b"".join(headers), self.format.header))
        return Pieces.of(self.read_each(starts, sizes))

    def latest(self) -> Meta:
        """The state after the last commit."""
        # A read may catch a meta page half written, so only two equal reads count.
        while (head := self.read(0, self.page_size + 256)) != self._head:
            self._head, self._latest = head, None
        if self._latest is None:
            older, newer = sorted((self._meta(head, start) for start in (0, self.page_size)), key=attrgetter("commit"))
            if older.commit != max(newer.commit - 1, 0):  # a damaged number would bring back the older state
                raise DamageError(f"its last two commits are said to be numbers {older.commit} and {newer.commit}")
            self._latest = newer
        return self._latest

    def _check_overflow(self, pages: Integers, headers: NDArray[np.void]) -> None:
        sound = (headers["number"] == pages) & (headers["kind"] == _OVERFLOW)
        require(sound, pages, "does not hold the value that belongs there")

    def _too_short(self, needed: int) -> DamageError:
        return DamageError(f"data.mdb has {self.size()} bytes, but needs {needed} or more")

    def _meta(self, head: bytes, start: int) -> Meta:
        kind = np.frombuffer(head, self.format.header, 1, start)["kind"].item()
        magic, *fields = _META_FIELDS.unpack_from(head, start + self.format.header.itemsize)
        meta = Meta(*fields)
        if not kind & _META or magic != _MAGIC or meta.page_size not in _PAGE_SIZES:
            raise DamageError(f"there is no meta page at byte {start}")
        if meta.last_page >= _MOST_PAGES:
            raise DamageError(f"its last page is said to be number {meta.last_page}")
        if meta.records > (self.size() if meta.commit else 0):
            raise DamageError(f"{self.size()} bytes and {meta.commit:,} commits cannot hold {meta.records:,} records")
        return meta


def items_at(content: bytes, starts: Integers, dtype: DTypeLike) -> NDArray[Any]:
    """The items of this type that start at these bytes."""
    size = np.dtype(dtype).itemsize
    at_every_byte = np.ndarray(len(content) - size + 1, f"V{size}", content, strides=1)
    return at_every_byte[starts].view(dtype)


def require(sound: NDArray[np.bool_], pages: Integers, complaint: str) -> None:
    """Complain of the first page that is not sound."""
    if not sound.all():
        raise DamageError(f"page {pages[sound.argmin()]} {complaint}")


def _seek_and_read(file: FileIO, size: int, start: int) -> bytes:
    """For Windows, which has no `os.pread`."""
    file.seek(start)
    return file.read(size)
