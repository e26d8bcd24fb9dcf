"""What stands behind a blob's `data` or `diff`: the one place where users' arrays and the engine's values meet.

The promise: an array from a blob always holds what Caffe would have there, and a write to it is always seen.

The engine deals only in immutable Values. So a pass that may have to be replayed just holds on to the Values that it
read, and whatever is derived from a Value, such as packed weights, is right for as long as that Value is current.
Users get memory on a *lease* instead, which their arrays keep alive. A storage is in one of six states:

| State    | The content is                    | After `value`        | After `array` | After `replace`           |
|----------|-----------------------------------|----------------------|---------------|---------------------------|
| empty    | zeros                             | stored               | as if stored  | stored or pending         |
| pending  | computed when it is read          | stored               | as if stored  | stored or pending         |
| stored   | a Value                           | stored               | released      | stored or pending         |
| released | the memory of a Value just let go | stored               | lent          | stored or pending         |
| lent     | memory that users may write       | lent                 | lent          | stale, if the arrays live |
| stale    | not yet in the users' arrays      | lent, by `refresh`   | lent          | stale                     |

Once the lease has ended, `value` and `replace` treat a lent or stale storage as a stored one.

Users get only a copy of a `steady` Value. Unless they change a bit of that, the engine goes on with the same Value, so
that looking at weights does not have them packed again.

Another thread or a signal handler may read at any moment, and an exception may come at any moment. So a transition is
prepared aside, and `_move` then makes it in one step, unless the state has changed meanwhile. No reader waits for a
pass, and none can undo what a pass wrote.
"""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from math import prod
from typing import Protocol, final

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine.memory import Array, Expendable, Layout, Memory, Value
from caffelite.ir.dtypes import F32, DType
from caffelite.locks import new_lock

_refreshing = new_lock()
"""Held for a copy into users' arrays, so that a late one cannot land on top of a newer one."""
_READS_BEFORE_FREEING = 3
"""A copy of weights that users gave back unchanged waits this long, since they often look again."""


class Pending(Protocol):
    """A value that is computed only if somebody reads it."""

    def resolve(self, storage: int, layout: Layout) -> Value:
        """The value for the storage with this serial, preferably in this layout."""


class Shaped(Protocol):
    @property
    def array_shape(self) -> tuple[int, ...]: ...


@dataclass(slots=True)
class _Clock:
    now: int = 0


clock = _Clock()
"""Moves whenever a `watched` storage may have changed. While it stands still, a pass need not look at those."""


class _Lease:
    """Memory that users have. It is the base of the arrays on it, and so of all of their views."""

    __slots__ = ("__array_interface__", "__weakref__", "memory")

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self.memory = memory
        data = memory.address, False
        self.__array_interface__ = {"version": 3, "typestr": dtype.typestr, "shape": shape, "data": data}

    def array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array in another shape than the first."""
        sublease = _Sublease(self.memory, shape, dtype)
        sublease.lease = self
        return np.asarray(sublease)


class _Sublease(_Lease):
    __slots__ = ("lease",)
    lease: _Lease


@final
@dataclass(slots=True, eq=False)
class _Released:
    memory: Memory
    value: weakref.ref[Value]
    """If this is dead, nothing else held the Value, and users can have its memory instead of a copy."""


@final
@dataclass(slots=True, eq=False)
class _Lent:
    memory: Memory
    lease: weakref.ref[_Lease]
    live: bool
    """Whether the users' arrays follow later writes. If not, they keep their values."""
    view: Array | None = None
    """The last live array, to make more from. It is dropped before anything asks whether the lease has ended."""
    copy: Value | None = None
    """What the engine last got. It serves again if the memory still holds the same."""
    idle: int = 0
    """How often the engine has read it since it found that the lease had ended, and that the `copy` was right."""


@final
@dataclass(slots=True, eq=False)
class _Stale:
    content: Value | Pending | None
    lease: weakref.ref[_Lease]
    count: int | None
    """How many elements of the content matter, if not all."""


@final
@dataclass(slots=True, eq=False)
class _Surrendered:
    """Pending content that a pass is writing over. As in Caffe, a reader gets the elements as they are just then."""

    memory: Memory

    def resolve(self, storage: int, layout: Layout) -> Value:
        return Value(self.memory.copy())


class Storage:
    """Counts are in elements, and sizes in bytes."""

    __slots__ = ("_state", "dtype", "serial", "shared", "was_read", "watched")
    _serials = itertools.count()

    def __init__(self) -> None:
        self.serial = next(self._serials)
        self.shared = False
        """Whether several blobs use it, in which case growing keeps what it holds."""
        self.was_read = False
        """Whether anything has read it since a pass wrote it."""
        self.watched = False
        """Whether its changes move the `clock`."""
        self.dtype = F32
        self._state: _State = None

    @property
    def pending(self) -> Pending | None:
        """What will compute the content, if that is yet to be done."""
        if type(state := self._state) is Value:
            return None
        content = state.content if type(state) is _Stale else state
        return None if isinstance(content, (Value, _Lent, _Released)) else content

    def value(self, count: int, layout: Layout) -> Value:
        """For the engine: what it holds now, as at least `count` elements."""
        self.was_read = True
        while True:
            state, size = self._state, count * self.dtype.itemsize
            if isinstance(state, Value) and state.layout == layout and state.size >= size:
                return state
            if type(state) is _Lent:
                if (copy := self._collect(state, size)) is not None:
                    return copy.converted(layout)
            elif type(state) is _Released:
                self._move(state, state.value() or Value(state.memory))
            elif type(state) is _Stale:
                self.refresh()
            else:
                value = self._computed(state, size, layout)
                self._move(state, value)
                return value

    def replace(self, content: Value | Pending, count: int) -> bool:
        """For the engine: hold this from now on. If True is returned, it is stale, and `refresh` should follow."""
        self.was_read = False
        while (state := self._state) is not content:
            if type(state) is _Lent:
                state.view = None
            if (type(state) is _Stale or (type(state) is _Lent and state.live)) and state.lease() is not None:
                if self._move(state, _Stale(content, state.lease, count)):
                    return True
            elif self._move(state, content):
                break
        return False

    def refresh(self) -> None:
        """Bring the users' arrays up to date. If the content has outgrown them, they stop following."""
        state = self._state
        if type(state) is not _Stale:
            return
        lease, size = state.lease(), (state.count or 0) * self.dtype.itemsize
        if lease is None or size > lease.memory.size:
            self._move(state, state.content)
            return
        self.was_read = True
        value = self._computed(state.content, size, None)
        size = value.size if state.count is None else size
        if size > lease.memory.size:
            self._move(state, value)
            return
        fresh = value.memory.array[:size]
        with _refreshing:
            if self._state is state:
                lease.memory.array[:size] = fresh
                self._move(state, _Lent(lease.memory, state.lease, live=True, copy=value))

    def evict(self, substitute: Pending) -> None:
        """For the engine: free the memory unless users can see it, and leave the content to `substitute`."""
        state = self._state
        if type(state) is _Lent:
            state.view = None
        if isinstance(state, Value) or (type(state) is _Lent and state.lease() is None):
            self._move(state, substitute)

    def surrender(self, count: int) -> Value:
        """For the engine: like `value`, but Expendable if nothing else holds it. `replace` should follow."""
        value: Value | None = self.value(count, None)
        assert value is not None
        memory = value.memory
        released = _Released(memory, weakref.ref(value))
        moved, value = self._move(value, released), None  # not even this function may hold the Value now
        if moved and released.value() is None and self._move(released, _Surrendered(memory)):
            return Expendable(memory)
        return self.value(count, None)

    def put(self, content: Value | Pending, count: int) -> None:
        if self.replace(content, count):
            self.refresh()

    def assign(self, shape: tuple[int, ...], values: ArrayLike) -> None:
        """Like a write to all of an `array`, without first fetching what is about to be overwritten."""
        count = prod(shape)
        memory = Memory.empty(count * self.dtype.itemsize)
        np.ndarray(shape, self.dtype.typestr, memory.array)[...] = values
        if self.replace(Value(memory), count):
            self.refresh()

    def array(self, blob: Shaped, *, live: bool = True) -> Array:
        """For users: a writable array. It follows later passes if it is `live`, and otherwise keeps its values."""
        self.was_read = True
        while True:
            # Writers set the shape before the content. So in this order, an old shape never meets a new content.
            state, shape, dtype = self._state, blob.array_shape, self.dtype
            if type(state) is _Lent and (view := state.view) is not None and live and view.shape == shape:
                return view.view()
            size = prod(shape) * dtype.itemsize
            if type(state) is _Lent:
                array = self._lend_again(state, shape, size, dtype, live)
            elif isinstance(state, Value) and state.layout is None and state.size >= size:
                released = _Released(state.memory, weakref.ref(state))
                moved = self._move(state, released)
                state = state if state.steady else None  # while this function holds the Value, users get a copy
                array = self._lend_released(released, shape, size, dtype, live) if moved else None
            elif type(state) is _Released:
                array = self._lend_released(state, shape, size, dtype, live)
            elif type(state) is _Stale:
                self.refresh()
                lease = state.lease() if live and type(self._state) is _Stale else None  # a newer write overtook
                array = lease.array(shape, dtype) if lease and lease.memory.size >= size else None
            else:
                array = self._lend_computed(state, shape, size, dtype, live)
            if array is not None:
                return array

    def peek(self, shape: tuple[int, ...]) -> Array:
        """For users: a copy. Even if the shape has outgrown the content, that stays as it is."""
        value, dtype = self.value(0, None) if self._state is not None else None, self.dtype
        value = self._computed(value, prod(shape) * dtype.itemsize, None)  # which must be held while its memory is read
        return value.memory.shaped(shape, dtype).copy()

    def promote(self, dtype: DType) -> None:
        """Hold this dtype from now on, if it is the wider one. Arrays that users have then stop following."""
        if dtype.itemsize <= self.dtype.itemsize:
            return
        promoted = None
        if self._state is not None:
            value = self.value(0, None)
            promoted = Value(Memory.of(value.memory.array.view(self.dtype.typestr), dtype))
            clock.now += 1
        self._state, self.dtype = promoted, dtype

    def _move(self, old: _State, new: _State) -> bool:
        """Compare and swap. It is atomic, as CPython switches threads and handles signals only at calls and loops."""
        if self._state is not old:
            return False
        if self.watched:
            clock.now += 1
        self._state = new
        return True

    def _computed(self, content: Value | Pending | None, size: int, layout: Layout) -> Value:
        """The content as a Value of at least this size. This changes no state."""
        if content is None:
            return Value(Memory.zeros(size), layout)
        value = content if isinstance(content, Value) else content.resolve(self.serial, layout)
        if value.size < size:
            grown = Memory.zeros(size)
            if self.shared:
                value = value.converted(None)
                grown.array[: value.size] = value.memory.array
            value = Value(grown)
        return value.converted(layout)

    def _collect(self, state: _Lent, size: int) -> Value | None:
        """A copy of what users can still write. Otherwise None, and the state has moved on."""
        state.view = None
        if state.lease() is None:
            return self._take_back(state, size)
        if state.memory.size < size:
            self._move(state, Value(state.memory.copy()))
        else:
            copy = state.copy
            if copy is None or not copy.memory.holds_the_same(state.memory):
                copy = Value(state.memory.copy())
            if self._move(state, state):  # no refresh has torn the copy, and the next pass will look again
                state.copy = copy
                return copy
        return None

    def _take_back(self, state: _Lent, size: int) -> Value | None:
        """After the lease: the steady Value, if users left its copy as it was. Otherwise as `_collect`."""
        value, memory = state.copy, state.memory
        if value and value.steady and value.size >= size and (state.idle or value.memory.holds_the_same(memory)):
            waiting = _Lent(memory, state.lease, state.live, copy=value, idle=state.idle + 1)
            return value if self._move(state, waiting if state.idle < _READS_BEFORE_FREEING else value) else None
        self._move(state, Value(memory))
        return None

    # Each of the following gives `array` its result, or None if the state has moved on and must be looked at again.

    def _lend(self, old: _State, memory: Memory, shape: tuple[int, ...], dtype: DType, live: bool) -> Array | None:
        lease = _Lease(memory, shape, dtype)
        array = np.asarray(lease)
        original = old.copy if type(old) is _Lent else old
        steady = original if isinstance(original, Value) and original.steady else None
        moved = self._move(old, _Lent(memory, weakref.ref(lease), live, array.view() if live else None, steady))
        return array if moved else None

    def _lend_released(
        self, state: _Released, shape: tuple[int, ...], size: int, dtype: DType, live: bool
    ) -> Array | None:
        value = state.value()
        if value is None and state.memory.size >= size:
            return self._lend(state, state.memory, shape, dtype, live)
        value = value or Value(state.memory)
        if not self._move(state, value) or value.size < size:
            return None
        copy = value.memory.copy()
        array = self._lend(value, copy, shape, dtype, live)
        return self._lend_overtaken(copy, shape, dtype, live) if array is None else array

    def _lend_again(self, state: _Lent, shape: tuple[int, ...], size: int, dtype: DType, live: bool) -> Array | None:
        if state.memory.size < size:
            self._collect(state, size)
            return None
        state.view = None
        lease = state.lease()
        if lease is None:
            return self._lend(state, state.memory, shape, dtype, live)
        if state.live and not live:
            return state.memory.shaped(shape, dtype).copy()
        if live and not state.live:
            return self._lend(state, state.memory.copy(), shape, dtype, live)
        array = lease.array(shape, dtype)
        state.view = array.view() if live else None
        return array

    def _lend_computed(
        self, content: Value | Pending | None, shape: tuple[int, ...], size: int, dtype: DType, live: bool
    ) -> Array | None:
        value = self._computed(content, size, None)
        return None if self._move(content, value) else self._lend_overtaken(value.memory.copy(), shape, dtype, live)

    def _lend_overtaken(self, memory: Memory, shape: tuple[int, ...], dtype: DType, live: bool) -> Array | None:
        """The content was replaced while it was fetched. Starting over might never end, so the array catches up."""
        lease, state = _Lease(memory, shape, dtype), self._state
        if live:
            if isinstance(state, (_Released, _Lent, _Stale)):
                return None
            if not self._move(state, _Stale(state, weakref.ref(lease), count=None)):
                return None
            self.refresh()
        return np.asarray(lease)


_State = None | Pending | Value | _Released | _Lent | _Stale
"""Empty, pending, stored, released, lent or stale."""
