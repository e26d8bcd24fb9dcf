"""Walking the B-trees of data.mdb, with a check that each page fits the place where it is found."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import le, lt
from typing import NamedTuple

import numpy as np

from caffelite.db.lmdb_file import DamageError, DataFile, Meta
from caffelite.db.lmdb_nodes import Branch, Leaves
from caffelite.db.store import Integers

_NO_PAGE = 2**64 - 1
_MOST_LEVELS = 32
_CACHED_BRANCHES = 2048  # about 30 MB, which lead to 300,000 leaves
_MOST_AHEAD = 4096  # records that a cursor decodes at once
_MOST_LEAVES = 512  # that hold those, so that they stay in the CPU's cache
_INDEX_AFTER = 1 / 64  # of the records. To look so many up in the tree takes about as long as to index all
_ABOVE_ALL = b"\xff" * (1 << 16)  # longer than any key


class _Siblings(NamedTuple):
    """Neighbours in the tree. The keys below `pages[n]` are from `bounds[n]` up to below `bounds[n + 1]`."""

    pages: list[int]
    bounds: list[bytes]

    def starting_at(self, key: bytes, count: int) -> "_Siblings":
        """So many of them, from the one that covers the key."""
        first = bisect_right(self.bounds, key, hi=len(self.pages)) - 1
        return _Siblings(self.pages[first : first + count], self.bounds[first : first + count + 1])


class _Run(NamedTuple):
    """All records whose keys are from `low` up to below `high`."""

    low: bytes
    high: bytes
    leaves: Leaves


class _Index:
    """Where each value is, by the hash of its key."""

    def __init__(self, file: DataFile, hashes: Integers, starts: Integers, sizes: Integers) -> None:
        order = hashes.argsort()
        self._file = file
        self._hashes, self._starts, self._sizes = hashes[order], starts[order], sizes[order]
        self._is_distinct = np.diff(self._hashes).all()
        self._checked = np.zeros(len(hashes), bool)  # whether a value has been read before, with its page's header

    def get(self, keys: Sequence[bytes]) -> list[bytes] | None:
        """The values of these keys, if it can tell them all."""
        hashes = _hashes(keys)
        places = self._hashes[:-1].searchsorted(hashes)
        if not self._is_distinct or (self._hashes[places] != hashes).any():
            return None
        read = self._file.read_each if self._checked[places].all() else self._file.values
        values = list(read(self._starts[places], self._sizes[places]))
        self._checked[places] = True
        return values


class Snapshot:
    """The records as one commit left them. The caller sees to it that no later commit reuses their pages."""

    def __init__(self, file: DataFile, meta: Meta) -> None:
        if meta.flags:
            raise DamageError(f"it has flags {meta.flags:#x}, for duplicate keys or another order of keys than Caffe's")
        if (levels := max(meta.depth, meta.free_depth)) > _MOST_LEVELS:
            raise DamageError(f"a tree is said to have {levels} levels")
        self.meta = meta
        self._file = file
        self._branches: dict[int, _Siblings] = {}
        self._run: _Run | None = None  # a cursor comes back to it
        self._lookups = 0
        self._index: _Index | None = None

    def scan(self, start: bytes, limit: int) -> tuple[Leaves, slice] | None:
        """The first records whose keys are not below `start`: at most `limit`, and None only if there is none."""
        if self.meta.root == _NO_PAGE or start >= _ABOVE_ALL:
            return None
        run = self._run
        if run is None or not run.low <= start < run.high:
            run = self._read_run(start, limit)
        first = bisect_left(range(len(run.leaves.keys)), start, key=run.leaves.keys.item)
        if first == len(run.leaves.keys):
            if run.high == _ABOVE_ALL:
                return None
            run = self._read_run(run.high, limit + 2 * first)  # the longer a cursor goes on, the more is read ahead
            first = 0
        return run.leaves, slice(first, first + limit)

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The values of these keys, or of the first few of them."""
        if self.meta.root == _NO_PAGE:
            return [None] * len(keys)
        if self._index is None and self._lookups > _INDEX_AFTER * self.meta.records:
            self._index = self._index_all()
        self._lookups += len(keys)
        if self._index and (values := self._index.get(keys)):
            return [*values]
        return self._get_from_tree(keys[:_MOST_LEAVES])

    def check_paths(self, keys: Sequence[bytes]) -> None:
        """Check the pages that lead to the places of these keys."""
        pages = [] if self.meta.root == _NO_PAGE else self._pages_of(keys)
        for first in range(0, len(pages), _MOST_LEAVES):
            Leaves(self._file, self.meta, pages[first : first + _MOST_LEAVES])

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
        """The pages that hold nothing. Each record of their tree has a count, and so many page numbers."""
        if self.meta.free_root == _NO_PAGE:
            return []
        pages = [self.meta.free_root]
        for _ in range(self.meta.free_depth - 1):
            pages = Branch(self._file, self.meta, pages).children()
            if len(set(pages)) < len(pages):
                raise DamageError("a page is in the tree of free pages twice")
        leaves = Leaves(self._file, self.meta, pages)
        free: list[int] = []
        for page, value in zip(leaves.pages, leaves.values(slice(None)), strict=True):
            if not value or len(value) % 8:
                raise DamageError(f"page {page} does not list free pages")
            count, *numbers = memoryview(value).cast("Q")
            free += numbers[:count]
        return free

    def _get_from_tree(self, keys: Sequence[bytes]) -> list[bytes | None]:
        leaves = Leaves(self._file, self.meta, self._pages_of(keys))
        nodes = dict(zip(leaves.keys.tolist(), range(len(leaves.keys)), strict=True))
        values = iter(leaves.values(np.array([nodes[key] for key in keys if key in nodes], np.int64)))
        return [next(values) if key in nodes else None for key in keys]

    def _pages_of(self, keys: Sequence[bytes]) -> list[int]:
        """The leaves that cover these keys, each once."""
        pages, beyond = [], b""
        for key in sorted(keys):
            if key >= beyond:
                (page,), (_, beyond) = self._leaves_from(key, 1)
                pages.append(page)
        return pages

    def _index_all(self) -> _Index:
        parts = [
            np.stack([_hashes(leaves.keys.tolist()), leaves.starts, leaves.sizes]) for leaves in self._all_leaves()
        ]
        columns = np.concatenate(parts, axis=1)
        if columns.shape[1] != self.meta.records:
            raise DamageError(f"it counts {self.meta.records:,} records, but holds {columns.shape[1]:,}")
        return _Index(self._file, *columns)

    def _all_leaves(self) -> Iterator[Leaves]:
        start = b""
        while start != _ABOVE_ALL:
            _, start, leaves = self._read_run(start, _MOST_AHEAD)
            yield leaves

    def _read_run(self, start: bytes, records: int) -> _Run:
        """The leaf that covers `start`, and enough of the next to hold about so many records."""
        count = min(records, _MOST_AHEAD) * self.meta.leaves // max(self.meta.records, 1) + 1
        pages, bounds = self._leaves_from(start, min(count, _MOST_LEAVES))
        leaves = Leaves(self._file, self.meta, pages)
        if not (ascending := leaves.ascending()).all():
            raise _disorder(leaves.pages[ascending.argmin()])
        _check_order(le, bounds, leaves.keys[leaves.firsts].tolist(), pages)
        _check_order(lt, leaves.keys[leaves.lasts].tolist(), bounds[1:], pages)
        self._run = _Run(bounds[0], bounds[-1], leaves)
        return self._run

    def _leaves_from(self, key: bytes, count: int) -> _Siblings:
        """The leaf that covers a key, and the next ones below the same branch, up to `count` in all."""
        level = _Siblings([self.meta.root], [b"", _ABOVE_ALL])
        for _ in range(self.meta.depth - 1):
            (page,), (low, high) = level.starting_at(key, 1)
            level = self._branches.get(page) or self._read_branch(page, low, high)
            if level.bounds[0] != low or level.bounds[-1] != high:
                raise DamageError(f"page {page} is in the tree twice")
        return level.starting_at(key, count)

    def _read_branch(self, page: int, low: bytes, high: bytes) -> _Siblings:
        branch = Branch(self._file, self.meta, [page])
        children = _Siblings(branch.children(), [low, *branch.keys[1:].tolist(), high])  # the first node has no key
        _check_order(lt, children.bounds, children.bounds[1:], [page] * len(children.pages))
        if len(self._branches) == _CACHED_BRANCHES:
            self._branches.popitem()
        self._branches[page] = children
        return children


def _hashes(keys: Sequence[bytes]) -> Integers:
    return np.fromiter(map(hash, keys), np.int64, len(keys))


def _check_order(
    precedes: Callable[[bytes, bytes], bool], lows: list[bytes], highs: list[bytes], pages: list[int]
) -> None:
    """Each page has a pair of keys that must be in this order."""
    if not all(in_order := list(map(precedes, lows, highs))):
        raise _disorder(pages[in_order.index(False)])


def _disorder(page: int) -> DamageError:
    return DamageError(f"the keys of page {page} are out of order")
