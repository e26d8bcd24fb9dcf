"""What stands behind a blob's `data` or `diff`: the one place where users' arrays and the engine's values meet.

The promise: an array from a blob always holds what Caffe would have there, and a write to it is always seen.

The engine deals only in immutable Values. So a pass that may have to be replayed just holds on to the Values that it
read, and whatever is derived from a Value, such as packed weights, is right for as long as that Value is current.
Users get *host* memory instead. It is a Value's own if nobody else holds that Value, and otherwise a copy. While there
is host memory, it is the truth. Arrays on it keep a lease alive: once the lease is gone the memory simply becomes the
next Value, and until then it is compared before each pass that reads it and refreshed after each that writes it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from math import prod
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine.memory import Array, Layout, Memory, Value


class Pending(Protocol):
    """A value that is computed only if somebody reads it."""

    def resolve(self, storage: int, layout: Layout) -> Value:
        """The value for the storage with this serial, preferably in this layout."""


class _Lease:
    """The base of every array, view and sub-view that users get."""

    __slots__ = ("__array_interface__", "__weakref__", "live", "memory")

    def __init__(self, memory: Memory, live: bool) -> None:
        self.memory, self.live = memory, live

    def array(self, shape: tuple[int, ...], double: bool) -> Array:
        kind = "=f8" if double else "=f4"
        self.__array_interface__ = {"version": 3, "typestr": kind, "shape": shape, "data": (self.memory.address, 0)}
        return np.asarray(self)


def _no_lease() -> None:
    return None


class Storage:
    __slots__ = ("_host", "_lease", "_state", "_view", "double", "serial", "shared", "was_read", "watched")
    _serials = itertools.count()
    clock = -1
    """Moves whenever a `watched` storage may have changed. While it stands still, a pass need not look at those."""

    def __init__(self) -> None:
        self.serial = next(self._serials)
        self.shared = False
        """Whether several blobs use it, in which case growing keeps what it holds."""
        self.was_read = False
        """Whether anything has read it since a pass wrote it."""
        self.watched = False
        self.double = False
        """Whether its floats have 64 bits. Counts are in floats, and the sizes of memory in 32 bits."""
        self._state: Value | Pending | None = None
        self._host: Memory | None = None
        self._lease: Callable[[], _Lease | None] = _no_lease
        self._view: Array | None = None
        """The last live array, to make more from. It is dropped before anything asks whether users hold the lease."""

    @property
    def pending(self) -> Pending | None:
        return None if self._host is not None or isinstance(self._state, Value) else self._state

    def value(self, count: int, layout: Layout) -> Value:
        """For the engine: what it holds now, as at least `count` floats."""
        self.was_read = True
        count <<= self.double
        if self._host is not None:
            self._collect(self._host, count)
        state = self._state
        if not isinstance(state, Value):
            self._tick()
            state = Value(Memory.zeros(count), layout) if state is None else state.resolve(self.serial, layout)
        if state.size < count:
            self._tick()
            grown = Memory.zeros(count)
            if self.shared:
                state = state.converted(None)
                grown.array[: state.memory.size] = state.memory.array
            state = Value(grown)
        self._state = state = state if state.layout == layout else state.converted(layout)
        return state

    def replace(self, state: Value | Pending) -> bool:
        """For the engine: hold this from now on. If True is returned, users are watching and `refresh` must follow."""
        if self.watched and state is not self._state:
            self._tick()
        self._state, self.was_read = state, False
        self._view = self._host = None
        lease = self._lease()
        return lease is not None and lease.live

    def discard(self) -> None:
        """For the engine: drop what `replace` is about to replace, unless users can see it."""
        self._view = None
        if self._lease() is None:
            self._state = self._host = None

    def refresh(self, count: int) -> None:
        lease = self._lease()
        if lease is not None and (size := count << self.double) <= lease.memory.size:
            lease.memory.array[:size] = self.value(count, None).memory.array[:size]
            self._host = lease.memory
        else:
            self._lease = _no_lease

    def array(self, shape: tuple[int, ...], *, live: bool = True) -> Array:
        """For users: a writable array. It follows later passes if it is `live`, and otherwise keeps its values."""
        view = self._view
        if view is not None and live and view.shape == shape:
            return view.view()
        count, host, self._view = prod(shape), self._host, None
        lease = None if host is None else self._lease()
        if host is None or host.size < count << self.double:
            self._host, lease = self._release(count), None
        elif lease is not None and lease.live != live:
            if lease.live:
                return host.shaped(shape, self.double).copy()
            self._host, lease = host.copy(), None
        if lease is None:
            assert self._host is not None
            lease = _Lease(self._host, live)
            self._lease = weakref.ref(lease)
        if not live:
            return lease.array(shape, self.double)
        view = self._view = lease.array(shape, self.double)
        return view.view()

    def assign(self, shape: tuple[int, ...], values: ArrayLike) -> None:
        """Like `array(shape)[...] = values`, without first fetching what is about to be overwritten."""
        memory = Memory.empty((count := prod(shape)) << self.double)
        memory.shaped(shape, self.double)[...] = values
        self.put(Value(memory), count)

    def make_double(self) -> None:
        """Hold 64-bit floats from now on. Arrays that users have stop following."""
        if not self.double and (self._state is not None or self._host is not None):
            self._state = Value(Memory.of(self.value(0, None).memory.array, double=True))
            self._host, self._view, self._lease = None, None, _no_lease
            self._tick()
        self.double = True

    def put(self, state: Value | Pending, count: int) -> None:
        if self.replace(state):
            self.refresh(count)

    def _tick(self) -> None:
        if self.watched:
            Storage.clock = next(self._serials)

    def _collect(self, host: Memory, count: int) -> None:
        """Make the state agree with the host memory."""
        self._tick()
        state, self._view = self._state, None
        if self._lease() is None:
            self._state, self._host = Value(host), None
        elif not (isinstance(state, Value) and state.layout is None and state.memory.holds_the_same(host)):
            self._state = Value(host.copy())
        if host.size < count:
            self._host, self._lease = None, _no_lease

    def _release(self, count: int) -> Memory:
        """Give up the current value for memory with its content that can be written."""
        value = self.value(count, None)
        self._tick()
        memory, witness, self._state = value.memory, weakref.ref(value), None
        del value
        return memory if witness() is None else memory.copy()
