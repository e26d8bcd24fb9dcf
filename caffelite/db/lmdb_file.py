"""Reading data.mdb, with every page checked.

LMDB's own library maps the file and trusts it, so a damaged page kills the process or hides records. Here the file is
read, not mapped, and whatever is wrong with it is a `DamageError`.

The file is an array of pages. The first two are meta pages, which commits write in turn. Each names the roots of two
B-trees: one of the records, and one of the pages that are free.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from io import FileIO
from itertools import starmap
from operator import attrgetter, itemgetter
from typing import NamedTuple

_MAGIC = struct.pack("=I", 0xBEEFC0DE)
BRANCH, LEAF, _OVERFLOW, _META = 1, 2, 4, 8  # the kinds of page
_BIG_DATA = 1  # the flag of a node whose value has overflow pages
_PAGE_SIZES = [2**bits for bits in range(8, 17)]

_META_FIELDS = struct.Struct("=4s20x I36xQ 4xH26xQQ QQ")  # the magic number, and `Meta`
# A node starts with its value's size, its flags and its key's size. In a branch, the first two hold a page number.
_NODE = struct.Struct("=IHH")
PAGE_NUMBER = struct.Struct("=Q")


class DamageError(Exception):
    """The file is not what LMDB would have written."""


class Format(NamedTuple):
    """What differs between the files of LMDB 0.9 and 1.0."""

    header: struct.Struct  # of a page: its number, its kind, and where its offsets of nodes end
    origin: int  # where in a page those offsets count from
    odd_key_padding: int


_FORMATS = {1: Format(struct.Struct("=Q2xHH2x"), 0, 0), 3: Format(struct.Struct("=Q10xHH2x"), 24, 1)}  # by version


class Meta(NamedTuple):
    """The state of the database after a commit."""

    page_size: int
    free_root: int
    flags: int
    records: int
    root: int
    last_page: int
    commit: int  # its number


Extent = tuple[int, int]  # of a value in the file: its size and its start, as `os.pread` takes them


class Leaf(NamedTuple):
    keys: list[bytes]
    extents: list[Extent]


class Branch(NamedTuple):
    separators: list[bytes]  # the least key of each child but the first
    children: list[int]


class DataFile:
    """The pages of a data.mdb. A writer may be at work on it."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._pread = partial(os.pread, file.fileno()) if hasattr(os, "pread") else partial(_seek_and_read, file)
        if not self.size():
            raise DamageError("data.mdb is empty")
        for version, known in _FORMATS.items():
            if self.read(known.header.size, 8) == _MAGIC + struct.pack("=I", version):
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

    def values(self, extents: Sequence[Extent]) -> list[bytes]:
        header, page_size = self.format.header, self.page_size
        for _, start in extents:
            if start % page_size == header.size:  # a value with overflow pages follows the header of the first
                page = start // page_size
                if header.unpack(self.read(start - header.size, header.size))[:2] != (page, _OVERFLOW):
                    raise DamageError(f"page {page} does not hold the value that belongs there")
        values = list(starmap(self._pread, extents))
        if sum(map(len, values)) < sum(map(itemgetter(0), extents)):
            raise self._too_short(max(map(sum, extents)))
        return values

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

    def _too_short(self, needed: int) -> DamageError:
        return DamageError(f"data.mdb has {self.size()} bytes, but needs {needed} or more")

    def _meta(self, head: bytes, start: int) -> Meta:
        _, kind, _ = self.format.header.unpack_from(head, start)
        magic, *fields = _META_FIELDS.unpack_from(head, start + self.format.header.size)
        meta = Meta(*fields)
        if not kind & _META or magic != _MAGIC or meta.page_size not in _PAGE_SIZES:
            raise DamageError(f"there is no meta page at byte {start}")
        if meta.records > (self.size() if meta.commit else 0):
            raise DamageError(f"{self.size()} bytes and {meta.commit:,} commits cannot hold {meta.records:,} records")
        return meta


def _seek_and_read(file: FileIO, size: int, start: int) -> bytes:
    """For Windows, which has no `os.pread`."""
    file.seek(start)
    return file.read(size)


class Page:
    """A branch or a leaf: a header, the offsets of its nodes in the order of their keys, a gap, and the nodes."""

    def __init__(self, file: DataFile, meta: Meta, number: int) -> None:
        if number > meta.last_page:
            raise DamageError(f"it refers to page {number}, but the last is {meta.last_page}")
        header, origin, _ = file.format
        content = file.read(number * file.page_size, file.page_size)
        stated, self.kind, end = header.unpack_from(content)
        self.number, self._file = number, file
        self._file_end = (meta.last_page + 1) * file.page_size
        end += origin
        if stated != number or self.kind not in (BRANCH, LEAF) or not header.size < end < len(content) or end % 2:
            raise DamageError(f"page {number} is not the part of the tree that belongs there")
        self._offsets = memoryview(content)[header.size : end].cast("H")
        self._content = content[origin:]
        if max(self._offsets) + _NODE.size > len(self._content):
            raise DamageError(f"page {number} has a node beyond its end")

    def search(self, key: bytes) -> slice:
        """The last node whose key is not above this one, or else the first node."""
        after = bisect_right(self._offsets, key, 1, key=self._key)
        return slice(after - 1, after)

    def children(self, nodes: slice = slice(None)) -> Branch:
        offsets = self._offsets[nodes]
        headers = [_NODE.unpack_from(self._content, offset) for offset in offsets]
        return Branch(list(map(self._key, offsets[1:])), [low | high << 32 for low, high, _ in headers])

    def records(self, nodes: slice = slice(None)) -> Leaf:
        content, page_size = self._content, self._file.page_size
        header, origin, padding = self._file.format
        base = self.number * page_size + origin
        keys, extents = leaf = Leaf([], [])
        for offset in self._offsets[nodes]:
            size, flags, key_size = _NODE.unpack_from(content, offset)
            key_start = offset + _NODE.size
            keys.append(content[key_start : key_start + key_size])
            start = key_start + key_size + (key_size & padding)
            if flags & _BIG_DATA and start + PAGE_NUMBER.size <= len(content):
                start = PAGE_NUMBER.unpack_from(content, start)[0] * page_size + header.size
                end = self._file_end
            else:
                start += base
                end = base + len(content)
            if start + size > end:
                raise DamageError(f"page {self.number} has a value that lies out of bounds")
            extents.append((size, start))
        return leaf

    def _key(self, offset: int) -> bytes:
        start = offset + _NODE.size
        return self._content[start : start + _NODE.unpack_from(self._content, offset)[2]]
