"""The pages of LMDB's trees, decoded and checked many at a time.

A branch or a leaf is a header, the offsets of its nodes in the order of their keys, a gap, and the nodes. A node is a
header and a key. In a leaf, its value follows, or else the number of the value's first overflow page.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.db.lmdb_file import BRANCH, LEAF, DamageError, DataFile, Meta, items_at, require
from caffelite.db.store import Integers, Pieces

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
        self.firsts, self.lasts = firsts, firsts + counts - 1
        """For each page, the indices of its first node and its last."""
        self.pages = numbers.repeat(counts)
        """For each node, the number of its page."""
        self._bases = bases.repeat(counts)
        ranks = np.arange(len(self.pages)) - firsts.repeat(counts)
        offsets = (
            items_at(self._content, self._bases + header.itemsize + 2 * ranks, np.uint16).astype(np.int64) + origin
        )
        require(offsets + _NODE.itemsize <= file.page_size, self.pages, "has a node beyond its end")
        self._headers = items_at(self._content, self._bases + offsets, _NODE)
        key_starts, key_sizes = self._bases + offsets + _NODE.itemsize, self._headers["key_size"].astype(np.int64)
        self._key_ends = key_starts + key_sizes
        require(self._key_ends <= self._bases + file.page_size, self.pages, "has a key beyond its end")
        require(np.add.reduceat(key_sizes, firsts) < file.page_size, numbers, "has more keys than fit in it")
        self.keys_in_place = Pieces.within(self._content, key_starts, key_sizes)
        self.keys: NDArray[Any]
        """An array whose `tolist` and `item` give bytes. Keys mostly have one size, and then need no Python objects."""
        if key_sizes[0] and (key_sizes == key_sizes[0]).all():
            self.keys = items_at(self._content, key_starts, f"V{key_sizes[0]}")
        else:
            self.keys = np.array(list(self.keys_in_place), object)

    def ascending(self) -> NDArray[np.bool_]:
        """For each key but the last, whether it is below the next."""
        keys = self.keys if self.keys.dtype == object else self.keys.view(f"S{self.keys.itemsize}")
        return keys[:-1] < keys[1:]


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

    def values(self, nodes: slice | Integers) -> Pieces:
        if self._has_overflow:
            return self._file.values(self.starts[nodes], self.sizes[nodes])
        return Pieces.within(self._content, self._places[nodes], self.sizes[nodes])
