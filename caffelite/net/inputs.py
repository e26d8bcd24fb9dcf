"""A net's input blobs, which the threads that share the net may each give another shape."""

import threading
from collections.abc import Iterable
from typing import SupportsIndex

from caffelite.engine import Blob


class InputBlob(Blob):
    __slots__ = ("_latest", "_lock", "_per_thread")

    def __init__(self, lock: "threading.RLock") -> None:
        """`lock` is the net's."""
        super().__init__()
        self._lock, self._per_thread = lock, threading.local()
        self._latest = self.shape
        """The last shape that any thread asked for."""

    def reshape(self, *dims: SupportsIndex | Iterable[SupportsIndex]) -> None:
        """It waits for another thread's pass to end."""
        with self._lock:
            super().reshape(*dims)
            self._latest = self._per_thread.shape = self.shape

    def reclaim(self) -> None:
        """If another thread has reshaped it since the calling one did, go back to the caller's shape."""
        if self.shape == self._latest:
            self._latest = self.shape = getattr(self._per_thread, "shape", self.shape)
