"""Blocks of memory, and the values that passes read and make in them. Every size here is in bytes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import OutOfMemoryError
from caffelite.ir.dtypes import F32, DType
from caffelite.kernels import comparing, layouts

Array = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Layout = tuple[int, ...] | None
"""None for Caffe's row-major order, or else the shape of an array that lies with its axis 1 innermost."""

ALIGNMENT = 64  # a cache line
_NO_BYTES = c_char * 0
_LONG_COMPARISON = 64 << 10  # from which the team is worth the microseconds of its call
_MOST_SPARE = 64 << 20  # beyond as much as is in use
_LEAST_SPARE = 16 << 10  # what a small block is counted as
_SIZE_BITS = 3  # that a block's size is rounded up to, so that few blocks serve all sizes; unused pages cost nothing


class _Spares:
    """Freed blocks by size. A pass needs about the sizes that earlier ones dropped, and fresh pages are slow."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[tuple[Bytes, int]]] = defaultdict(list)
        self._total = 0
        self.in_use = 0

    def take(self, size: int) -> Memory:
        room = size + -size % (1 << (size >> _SIZE_BITS).bit_length())
        self.in_use += room
        try:
            block, address = self._blocks[room].pop()
        except IndexError:
            block, address = allocate(room)
        else:
            self._total -= room + _LEAST_SPARE
        return Memory(block if room == size else block[:size], address, (self, block))

    def give(self, block: Bytes, address: int) -> None:
        room = block.size
        self._total += room + _LEAST_SPARE
        self.in_use -= room
        if self._total > _MOST_SPARE + self.in_use:
            self._blocks, self._total = defaultdict(list), 0
        else:
            self._blocks[room].append((block, address))


class Memory:
    """An array of bytes and its address. Whoever uses the array must hold this object, or the array may be reused."""

    __slots__ = ("_origin", "address", "array", "size")
    empty = _Spares().take
    """Memory of this size with any content. It is reused once it is dropped."""

    def __init__(self, array: Bytes, address: int, origin: tuple[_Spares, Bytes] | None = None) -> None:
        self.array, self.address, self.size = array, address, array.size
        self._origin = origin

    def __del__(self) -> None:
        try:
            origin = self._origin
        except AttributeError:  # a signal handler raised before `__init__` began
            return
        if origin is not None:
            origin[0].give(origin[1], self.address)

    @property
    def __array_interface__(self) -> dict[str, object]:
        """`np.asarray(memory)` is an array that holds this object."""
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}

    @staticmethod
    def together(sizes: Sequence[int]) -> list[Memory]:
        """Neighbours in one block. NumPy gives a large one huge pages, which are quicker to get and to stream."""
        starts = list(itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        block, address = allocate(starts[-1])
        return [Memory(block[at : at + size], address + at) for at, size in zip(starts, sizes, strict=False)]

    @staticmethod
    def zeros(size: int) -> Memory:
        return Memory(*allocate(size))

    @staticmethod
    def of(array: NDArray[Any], dtype: DType) -> Memory:
        """The array's own memory if kernels can use it as it is, or else a copy."""
        if array.dtype != dtype.typestr or not array.flags.carray:
            array = np.array(array, dtype.typestr, order="C")
        flat = np.frombuffer(array, np.uint8)
        return Memory(flat, addressof(_NO_BYTES.from_buffer(flat.data)))  # much quicker than `flat.ctypes.data`

    def shaped(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of its first elements."""
        return np.ndarray(shape, dtype.typestr, self.array)

    def copy(self) -> Memory:
        copy = Memory.empty(self.size)
        copy.array[...] = self.array
        return copy

    def holds_the_same(self, other: Memory) -> bool:
        if self.size != other.size:
            return False
        if self.size < _LONG_COMPARISON:
            return self.array.tobytes() == other.array.tobytes()
        return comparing.are_equal(self.address, other.address, self.size)


def allocate(size: int) -> tuple[Bytes, int]:
    """Zeros that start on a cache line, and their address. Pages cost nothing until they are touched."""
    try:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(
            f"out of memory: {size / 2**30:.1f} GiB are needed at once; try a smaller batch"
        ) from error
    address = raw.ctypes.data
    skipped = -address % ALIGNMENT
    return raw[skipped : skipped + size], address + skipped


class Value:
    """Memory that is never written again, and belongs to no other Value. `serial` stands for its content."""

    __slots__ = ("__weakref__", "layout", "memory", "serial", "size", "steady")
    _serials = itertools.count()

    def __init__(self, memory: Memory, layout: Layout = None) -> None:
        self.memory, self.layout, self.serial = memory, layout, next(self._serials)
        self.size = memory.size  # known without the memory, which a value on a GPU gets only on demand
        self.steady = False
        """Whether a pass has taken it for weights that stay, and so may have packed it."""

    def converted(self, layout: Layout) -> Value:
        """The same elements in another layout. Only values of F32 have more than one."""
        if layout == self.layout:
            return self
        if layout is not None and self.layout is not None:
            return self.converted(None).converted(layout)
        images, channels, *space = layout or self.layout or ()
        rows, columns = (channels, prod(space)) if layout else (prod(space), channels)
        result = Value(Memory.empty(self.memory.size), layout)
        if size := images * rows * columns * F32.itemsize:
            assert size <= self.size
            layouts.transpose(self.memory.address, result.memory.address, images, rows, columns)
        if size < self.size:  # a blob that has shrunk sees these again when it grows
            result.memory.array[size:] = self.memory.array[size:]
        return result


class Expendable(Value):
    """The one exception: an input whose last holder has given it up, so that a run may write a result over it."""

    __slots__ = ()


class Loaded(Value):
    """Weights from a file. Until somebody asks for their `memory`, a packed form can stand in for it."""

    __slots__ = ("_fetch", "_kept")

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        del self.memory
        self._fetch: Callable[[], Memory] = lambda: memory
        self._kept: Memory | None = None

    def __getattr__(self, name: str) -> Memory:
        """Python comes here only while the slot is empty. From then on, the memory stays where it is."""
        if name != "memory":
            raise AttributeError(name)
        memory = self._fetch()
        self.memory = self._kept = kept = self._kept or memory  # which another thread may have fetched meanwhile
        self._fetch = lambda: kept
        return kept

    def borrow(self) -> Memory:
        """The memory, for only as long as the caller holds it."""
        return self._fetch()

    def shed(self, unpack: Callable[[], Memory]) -> None:
        """Free the memory, unless somebody has asked for it. `unpack` makes it again."""
        if self._kept is None:
            self._fetch = unpack


def new_batch(shape: Sequence[int]) -> Array:
    """An array whose memory goes back to the engine's pool with its last view, so that batches touch no new pages."""
    return np.asarray(Memory.empty(prod(shape) * F32.itemsize)).view(np.float32).reshape(shape)
