"""Making the next batches while the net works on this one."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

from caffelite.ir.sizes import ceil_div

T = TypeVar("T")

_LARGE_BLOCK = 30 << 20


class Prefetcher(Generic[T]):
    """An iterator over `produce(0)` that a thread keeps `depth` items ahead.

    `produce(n)` gives the same stream from item n on. So `position` is the only state, and whatever disturbs the
    thread (a seek, an error, a fork) is met by starting another there. `produce` must not refer to the prefetcher's
    owner, or the thread would keep them both alive.

    Waking the thread takes longer than making a small item. So it makes a `bunch` at a time, and keeps two at least.
    """

    def __init__(self, produce: Callable[[int], Iterator[T]], depth: int, bunch: int = 1) -> None:
        # Once glibc has freed a block this large, it keeps twice as much free heap. Otherwise it would give the pages
        # of each batch's records back to the system, and fault them in again for the next.
        bytes(_LARGE_BLOCK)
        self._produce = produce
        self._bunch = bunch
        self._bunches = max(ceil_div(depth, bunch), min(bunch, 2))
        self._worker: _Worker[T] | None = None
        self.position = 0  # how many items have been taken

    def seek(self, position: int) -> None:
        self.position = position
        self.stop()

    def stop(self) -> None:
        """End the thread and drop what it has made. Asking for the next item starts another."""
        if self._worker is not None:
            self._worker = None
            self._dismiss()

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        """The next item, or the error that came in its place; that item is then tried again the next time."""
        if self._worker is None or self._worker.pid != os.getpid():
            self.stop()
            self._worker = _Worker(self._produce(self.position), self._bunches, self._bunch)
            self._dismiss = weakref.finalize(self, self._worker.dismiss)
        try:
            item = self._worker.take()
            self.position += 1
        except BaseException:
            self.stop()
            raise
        return item


class _Worker(Generic[T]):
    """A thread that makes a bunch per ticket. Putting into a SimpleQueue never blocks, so finalizers may do it."""

    def __init__(self, items: Iterator[T], tickets: int, bunch: int) -> None:
        self.pid = os.getpid()
        self._bunch = bunch
        self._taken = 0
        self._dismissed = False
        self._ready: SimpleQueue[T | BaseException] = SimpleQueue()
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(tickets):
            self._tickets.put(None)
        threading.Thread(target=self._run, args=[items], name="caffelite-prefetch", daemon=True).start()

    def take(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        self._taken += 1
        if self._taken % self._bunch == 0:
            self._tickets.put(None)
        return item

    def dismiss(self) -> None:
        self._dismissed = True
        self._tickets.put(None)

    def _run(self, items: Iterator[T]) -> None:
        try:
            while True:
                self._tickets.get()
                for _ in range(self._bunch):
                    if self._dismissed:
                        return
                    self._ready.put(next(items))
        except BaseException as error:
            self._ready.put(error)
