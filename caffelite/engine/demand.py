"""Which blobs a pass stores for their readers, besides its results."""

from collections.abc import Iterable

from caffelite.engine.memory import Layout
from caffelite.engine.storage import Storage

_PASSES_UNREAD = 3
"""After this many passes in which nobody read it, a blob that was stored for its readers is left pending again."""


class Demand:
    """A blob that is read after two passes in a row is worth storing, until the reading stops."""

    def __init__(self, storages: Iterable[Storage]) -> None:
        self.requests: dict[int, Layout] = {}
        """The serials of the pending storages that were read since the last review. Replays fill it."""
        self.idle = True
        """Whether a review would find nothing, unless there are requests."""
        self._storages = {storage.serial: storage for storage in storages}
        self._earlier_requests: dict[int, Layout] = {}
        self._wanted: dict[Storage, tuple[Layout, int]] = {}
        """In which layout each is read, and for how many passes it has gone unread."""

    def review(self) -> dict[Storage, Layout]:
        """Before a pass: what it should store."""
        self.idle = False
        requests = self.requests.copy()
        self.requests.clear()
        wanted = {}
        for storage, (layout, unread) in self._wanted.items():
            unread = 0 if storage.was_read else unread + 1
            if unread < _PASSES_UNREAD:
                wanted[storage] = layout, unread
        for serial in requests.keys() & self._earlier_requests.keys():
            wanted[self._storages[serial]] = requests[serial], 0
        self._wanted, self._earlier_requests = wanted, requests
        self.idle = not wanted and not requests
        return {storage: layout for storage, (layout, _) in wanted.items()}
