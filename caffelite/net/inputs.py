"""A net's input blobs, which the threads that share the net may each give another shape."""

import threading
from collections.abc import Iterable
from typing import SupportsIndex

from caffelite.engine import Blob, Shape


class InputBlob(Blob):
    __slots__ = ("_lock", "_per_thread")

    def __init__(self, lock: "threading.RLock") -> None:
        """`lock` is the net's."""
        super().__init__()
        self._lock, self._per_thread = lock, threading.local()

    def reshape(self, *dims: SupportsIndex | Iterable[SupportsIndex]) -> None:
        """It waits for another thread's pass to end."""
        with self._lock:
            super().reshape(*dims)
            self._per_thread.shape = self.shape

    def reclaim(self, given: Shape, first_axis: int = 0) -> None:
        """Go back to the shape that the calling thread last asked for, if only that fits `given` from this axis on."""
        own = getattr(self._per_thread, "shape", self.shape)
        if own[first_axis:] == given[first_axis:] != self.shape[first_axis:]:
            self.shape = own
