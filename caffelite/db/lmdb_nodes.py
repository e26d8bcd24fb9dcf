"""The pages of LMDB's trees, decoded and checked many at a time.

A branch or a leaf is a header, the offsets of its nodes in the order of their keys, a gap, and the nodes. A node is a
header and a key. In a leaf, its value follows, or else the number of the value's first overflow page.
"""

from collections.abc import Sequence

import numpy as np

from caffelite.db.lmdb_file import BRANCH, LEAF, DamageError, DataFile, Integers, Meta, cut, items_at, require
from caffelite.db.store import Values

_NODE = np.dtype([("size", "u4"), ("flags", "u2"), ("key_size", "u2")])  # in a branch, the first two are a page number
_PAGE_NUMBER = np.dtype(np.uint64)
_BIG_DATA = 1  # the flag of a node whose value has overflow pages


class Nodes:
    """The nodes of some pages of one kind, page after page."""

    kind: int

    def __init__(self, file: DataFile, meta: Meta, pages: Sequence[int]) -> None:
        if max(pages) > meta.last_page:
            raise DamageError(f"it refers to page {max(pages)}, but the last is {meta.last_page}")
        header, origin, _ = file.format
        numbers = np.array(pages, np.int64)
        self._content, bases = file.pages(numbers)
        headers = items_at(self._content, bases, header)
        ends = headers["end"].astype(np.int64) + origin
        sound = (headers["number"] == numbers) & (headers["kind"] == self.kind)
        sound &= (header.itemsize < ends) & (ends < file.page_size) & (ends % 2 == 0)
        require(sound, numbers, "is not the part of the tree that belongs there")

        counts = (ends - header.itemsize) // 2
        firsts = counts.cumsum() - counts
        self.firsts: list[int] = firsts.tolist()
        """For each page, the index of its first node."""
        self.pages = numbers.repeat(counts)
        """For each node, the number of its page."""
        self._bases = bases.repeat(counts)
        ranks = np.arange(len(self.pages)) - firsts.repeat(counts)
        offsets = (
            items_at(self._content, self._bases + header.itemsize + 2 * ranks, np.uint16).astype(np.int64) + origin
        )
        require(offsets + _NODE.itemsize <= file.page_size, self.pages, "has a node beyond its end")
        self._headers = items_at(self._content, self._bases + offsets, _NODE)
        key_starts = self._bases + offsets + _NODE.itemsize
        self._key_ends = key_starts + self._headers["key_size"]
        require(self._key_ends <= self._bases + file.page_size, self.pages, "has a key beyond its end")
        key_bytes = np.add.reduceat(self._key_ends - key_starts, firsts)
        require(key_bytes < file.page_size, numbers, "has more keys than fit in it")
        self.keys = cut(self._content, key_starts, self._key_ends)


class Branch(Nodes):
    kind = BRANCH

    def children(self) -> list[int]:
        low, high = (self._headers[field].astype(np.int64) for field in ("size", "flags"))
        pages: list[int] = (high << 32 | low).tolist()
        return pages


class Leaves(Nodes):
    kind = LEAF

    def __init__(self, file: DataFile, meta: Meta, pages: Sequence[int]) -> None:
        super().__init__(file, meta, pages)
        header, _, padding = file.format
        self._file = file
        self._places = self._key_ends + (self._headers["key_size"] & padding)  # of what follows each key
        overflows = (self._headers["flags"] & _BIG_DATA).astype(bool)
        self._has_overflow = overflows.any()
        self.sizes = self._headers["size"].astype(np.int64)
        """For each value, its size."""
        self.starts = self._places - self._bases + self.pages * file.page_size
        """For each value, its place in the file."""

        ends = self._places + np.where(overflows, _PAGE_NUMBER.itemsize, self.sizes)
        require(ends <= self._bases + file.page_size, self.pages, "has a value that lies out of bounds")
        if self._has_overflow:
            firsts = np.minimum(
                items_at(self._content, self._places[overflows], _PAGE_NUMBER), meta.last_page + 1
            ).astype(np.int64)
            self.starts[overflows] = firsts * file.page_size + header.itemsize
            in_file = self.starts + self.sizes <= (meta.last_page + 1) * file.page_size
            require(in_file, self.pages, "has a value that lies out of bounds")

    def values(self, nodes: slice | Integers) -> Values:
        if self._has_overflow:
            return self._file.values(self.starts[nodes], self.sizes[nodes])
        sizes = self.sizes[nodes]
        return Values([self._content] * len(sizes), self._places[nodes], sizes)
