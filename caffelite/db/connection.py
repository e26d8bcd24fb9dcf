"""One native handle per database and process, as both libraries demand, shared by all who have it open."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

from caffelite.db.store import Store

_lock = threading.RLock()  # held during every native call, so that no fork or close comes in the middle of one
_Place = tuple[type[Store], Path]
_connections: WeakValueDictionary[_Place, "Connection"] = WeakValueDictionary()
_open: dict[_Place, Store] = {}


class Connection:
    """Opens its store when it is needed: for writing while any user writes, and afresh in a forked child."""

    def __init__(self, kind: type[Store], folder: Path) -> None:
        self._kind = kind
        self._folder = folder
        self._writes: WeakKeyDictionary[object, bool] = WeakKeyDictionary()  # by user
        self._store: Store | None = None

    @staticmethod
    def join(user: object, kind: type[Store], folder: Path, writes: bool) -> "Connection":
        folder = folder.resolve()
        with _lock:
            connection = _connections.setdefault((kind, folder), Connection(kind, folder))
            connection._writes[user] = writes
            connection._disconnect()  # the files may have been replaced since the others came
            return connection

    def leave(self, user: object) -> None:
        with _lock:
            if self._writes.pop(user) or not self._writes:
                self._disconnect()

    @contextmanager
    def store(self) -> Iterator[Store]:
        with _lock, self._kind.explaining(str(self._folder)):
            if self._store is None:
                place = self._kind, self._folder
                if place in _open:  # its connection has just died on another thread, which waits for the lock
                    _open.pop(place).close()
                self._store = _open[place] = self._kind(self._folder, writable=any(self._writes.values()))
                # Unlike weakref.finalize, this also runs when a multiprocessing worker ends, and never in a fork.
                self._close = Finalize(self, _close, [place, self._store], exitpriority=0)
            yield self._store

    def _disconnect(self) -> None:
        if self._store is not None:
            self._store = None
            self._close()


def _close(place: _Place, store: Store) -> None:
    with _lock:
        if _open.get(place) is store:
            _open.pop(place).close()


def _disown_all() -> None:
    _lock.release()
    while _open:
        _open.popitem()[1].disown()
    for connection in _connections.values():
        connection._store = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown_all)
