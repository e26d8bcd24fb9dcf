"""Walking the B-trees of data.mdb, with a check that each page fits the place where it is found."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import lt

from caffelite.db.lmdb_file import BRANCH, LEAF, PAGE_NUMBER, Branch, DamageError, DataFile, Extent, Leaf, Meta, Page

_NO_PAGE = 2**64 - 1
_MOST_LEVELS = 32
_CACHED_BRANCHES = 2048  # about 30 MB, which lead to 300,000 leaves
_MOST_INDEXED = 1 << 18  # records, at about 250 bytes each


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
        self._all = Leaf([], [])  # with `_index`, all records of a small database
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
        """The pages that hold nothing. Each record of their tree has a count, and so many page numbers."""
        free: list[int] = []
        pending, seen = [self.meta.free_root] * (self.meta.free_root != _NO_PAGE), set()
        while pending:
            page = Page(self._file, self.meta, pending.pop())
            if page.number in seen:
                raise DamageError(f"page {page.number} is in the tree of free pages twice")
            seen.add(page.number)
            if page.kind == BRANCH:
                pending += page.children().children
                continue
            for value in self._file.values(page.records().extents):
                if not value or len(value) % PAGE_NUMBER.size:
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
        """Where a key's value is. Of a page that is not cached, only the nodes that the search meets are parsed."""
        number = self.meta.root
        if number == _NO_PAGE:
            return None
        for _ in range(_MOST_LEVELS):
            if branch := self._branches.get(number):
                number = branch.children[bisect_right(branch.separators, key)]
                continue
            page = Page(self._file, self.meta, number)
            if page.kind == LEAF:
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
            page = Page(self._file, self.meta, number)
            if page.kind == LEAF:
                leaf = page.records()
                _check_order(leaf.keys, number)
                self._last_leaf = number, leaf
                return leaf
            if len(self._branches) == _CACHED_BRANCHES:
                self._branches.popitem()
            self._remember(page)
        return self._branches[number]

    def _remember(self, page: Page) -> None:
        if len(self._branches) < _CACHED_BRANCHES:
            branch = page.children()
            _check_order(branch.separators, page.number)
            self._branches[page.number] = branch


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
