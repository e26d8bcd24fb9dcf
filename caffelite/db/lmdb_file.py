"""Reading data.mdb, with every page checked.

LMDB's own library maps the file and trusts it, so a damaged page kills the process or hides records. Here the file is
read, not mapped, and whatever is wrong with it is a `DamageError`.

The file is an array of pages. The first two are meta pages, which commits write in turn. Each names the roots of two
B-trees: one of the records, and one of the pages that are free.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import FileIO
from itertools import starmap
from operator import attrgetter, itemgetter, lt
from typing import NamedTuple

_MAGIC = struct.pack("=I", 0xBEEFC0DE)
_BRANCH, _LEAF, _OVERFLOW, _META = 1, 2, 4, 8  # the kinds of page
_BIG_DATA = 1  # the flag of a node whose value has overflow pages
_NO_PAGE = 2**64 - 1
_PAGE_SIZES = [2**bits for bits in range(8, 17)]
_MOST_LEVELS = 32
_CACHED_BRANCHES = 2048  # about 30 MB, which lead to 300,000 leaves
_MOST_INDEXED = 1 << 18  # records, at about 250 bytes each

_META_FIELDS = struct.Struct("=4s20x I36xQ 4xH26xQQ QQ")  # the magic number, and `Meta`
_NODE = struct.Struct(
    "=IHH"
)  # the value's size, flags, and the key's size. A branch has a page number in the first two
_PAGE_NUMBER = struct.Struct("=Q")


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


class Snapshot:
    """The records as one commit left them. The caller sees to it that no later commit reuses their pages."""

    def __init__(self, file: DataFile, meta: Meta) -> None:
        if meta.flags:
            raise DamageError(f"it has flags {meta.flags:#x}, for duplicate keys or another order of keys than Caffe's")
        self.meta = meta
        self._file = file
        self._branches: dict[int, Branch] = {}
        self._last_leaf = _NO_PAGE, Leaf([], [])  # a cursor comes back to it
        self._served = 0  # records
        self._all = Leaf([], [])
        self._index: dict[bytes, Extent] = {}

    def scan(self, start: bytes, limit: int) -> Leaf:
        """The first `limit` records whose keys are not below `start`."""
        leaves = [self._all] if self._is_indexed() else self._leaves(self.meta.root, start)
        found = _join(leaves, start, limit)
        self._served += len(found.keys)
        return found

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The values of these keys."""
        extents = list(map(self._index.get if self._is_indexed() else self._find, keys))
        self._served += len(keys)
        values = iter(self._file.values(list(filter(None, extents))))
        return [extent and next(values) for extent in extents]

    def check_length(self) -> None:
        """A sound file may end before its last page, since LMDB does not write a page that is free again at once."""
        size, pages = self._file.size(), self.meta.last_page + 1
        missing = range(size // self._file.page_size, pages)
        if not missing:
            return
        with suppress(DamageError):
            if len({page for page in self.free_pages() if page in missing}) == pages - missing.start:
                return
        raise DamageError(f"data.mdb has {size} of {pages * self._file.page_size} bytes")

    def free_pages(self) -> list[int]:
        """Each record of their tree holds a count, and so many page numbers."""
        free: list[int] = []
        pending, seen = [self.meta.free_root] * (self.meta.free_root != _NO_PAGE), set()
        while pending:
            page = _Page(self._file, self.meta, pending.pop())
            if page.number in seen:
                raise DamageError(f"page {page.number} is in the tree of free pages twice")
            seen.add(page.number)
            if page.kind == _BRANCH:
                pending += page.children().children
                continue
            for value in self._file.values(page.records().extents):
                if not value or len(value) % _PAGE_NUMBER.size:
                    raise DamageError(f"page {page.number} does not list free pages")
                count, *numbers = memoryview(value).cast("Q")
                free += numbers[:count]
        return free

    def _is_indexed(self) -> bool:
        """From its second epoch on, a small database is served from memory's copy of its keys, not from its tree."""
        if not self._index and self.meta.records < min(self._served, _MOST_INDEXED):
            self._all = _join(self._leaves(self.meta.root, b""), b"", _MOST_INDEXED)
            if len(self._all.keys) != self.meta.records:
                raise DamageError(f"it counts {self.meta.records:,} records, but holds {len(self._all.keys):,}")
            self._index = dict(zip(*self._all, strict=True))
        return bool(self._index)

    def _find(self, key: bytes) -> Extent | None:
        """Of a page that is not cached, this parses only the nodes that the search meets."""
        number = self.meta.root
        if number == _NO_PAGE:
            return None
        for _ in range(_MOST_LEVELS):
            if branch := self._branches.get(number):
                number = branch.children[bisect_right(branch.separators, key)]
                continue
            page = _Page(self._file, self.meta, number)
            if page.kind == _LEAF:
                (nearest,), (extent,) = page.records(page.search(key))
                return extent if nearest == key else None
            self._remember(page)
            (number,) = page.children(page.search(key)).children
        raise DamageError(f"page {number} is among its own descendants")

    def _leaves(
        self, number: int, start: bytes, low: bytes = b"", high: bytes | None = None, levels: int = _MOST_LEVELS
    ) -> Iterator[Leaf]:
        """The leaves below a page, from that of `start` on. Their keys must be from `low` up to below `high`."""
        if number == _NO_PAGE:  # the root of an empty tree
            return
        if not levels:
            raise DamageError(f"page {number} is among its own descendants")
        node = self._parsed(number)
        if isinstance(node, Leaf):
            if node.keys[0] < low or (high is not None and node.keys[-1] >= high):
                raise DamageError(f"the keys of page {number} are out of order")
            yield node
            return
        separators, children = node
        for at in range(bisect_right(separators, start), len(children)):
            least = separators[at - 1] if at else low
            beyond = separators[at] if at < len(separators) else high
            yield from self._leaves(children[at], start, least, beyond, levels - 1)

    def _parsed(self, number: int) -> Branch | Leaf:
        if number == self._last_leaf[0]:
            return self._last_leaf[1]
        if number not in self._branches:
            page = _Page(self._file, self.meta, number)
            if page.kind == _LEAF:
                self._last_leaf = number, page.records()
                _check_order(self._last_leaf[1].keys, number)
                return self._last_leaf[1]
            if len(self._branches) == _CACHED_BRANCHES:
                self._branches.popitem()
            self._remember(page)
        return self._branches[number]

    def _remember(self, page: "_Page") -> None:
        if len(self._branches) < _CACHED_BRANCHES:
            branch = page.children()
            _check_order(branch.separators, page.number)
            self._branches[page.number] = branch


class _Page:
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
        if stated != number or self.kind not in (_BRANCH, _LEAF) or not header.size < end < len(content) or end % 2:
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
            if flags & _BIG_DATA and start + _PAGE_NUMBER.size <= len(content):
                start = _PAGE_NUMBER.unpack_from(content, start)[0] * page_size + header.size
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


def _join(leaves: Iterable[Leaf], start: bytes, limit: int) -> Leaf:
    """The first `limit` records of these leaves whose keys are not below `start`."""
    keys, extents = found = Leaf([], [])
    for leaf in leaves:
        first = 0 if keys else bisect_left(leaf.keys, start)
        end = first + limit - len(keys)
        keys += leaf.keys[first:end]
        extents += leaf.extents[first:end]
        if len(keys) == limit:
            break
    return found


def _check_order(keys: list[bytes], page: int) -> None:
    if not all(map(lt, keys, keys[1:])):
        raise DamageError(f"the keys of page {page} are out of order")
