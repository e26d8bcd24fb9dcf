"""Blocks of floats, and the values that passes read and make in them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffelite.errors import CaffeError

Array = NDArray[np.float32]
Layout = tuple[int, ...] | None
"""None for Caffe's row-major order, or else the shape of an array that lies with its axis 1 innermost."""

_ALIGNMENT = 64


class _Spares:
    """Freed blocks by size. A pass needs the sizes that the one before it dropped, and fresh pages are slow."""

    LIMIT = 16 << 20  # floats, beyond as many as are in use
    LEAST = 4096  # what a small block is counted as

    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[Array, int]]] = {}
        self._total = 0
        self.in_use = 0

    def take(self, size: int) -> tuple[Array, int] | None:
        self.in_use += size
        try:
            block = self._blocks[size].pop()
        except LookupError:
            return None
        self._total -= size + self.LEAST
        return block

    def give(self, array: Array, address: int) -> None:
        self._total += array.size + self.LEAST
        self.in_use -= array.size
        if self._total > self.LIMIT + self.in_use:
            self._blocks, self._total = {}, 0
        else:
            self._blocks.setdefault(array.size, []).append((array, address))


class Memory:
    """A flat array and its address. Whoever uses the array must hold this object, or the array may be reused."""

    __slots__ = ("_reusable", "address", "array", "size")
    _spares = _Spares()

    def __init__(self, array: Array, address: int, reusable: bool) -> None:
        self.array, self.address, self.size, self._reusable = array, address, array.size, reusable

    def __del__(self) -> None:
        if self._reusable:
            self._spares.give(self.array, self.address)

    @property
    def __array_interface__(self) -> dict[str, object]:
        """`np.asarray(memory)` is an array that holds this object."""
        return {"version": 3, "typestr": "=f4", "shape": (self.size,), "data": (self.address, False)}

    @staticmethod
    def empty(size: int, *, reusable: bool = True) -> Memory:
        return Memory(*(reusable and Memory._spares.take(size)) or allocate(size), reusable)

    @staticmethod
    def together(sizes: Sequence[int]) -> list[Memory]:
        """Neighbours in one block. NumPy gives a large one huge pages, which are quicker to get and to stream."""
        starts = list(itertools.accumulate((size + -size % (_ALIGNMENT // 4) for size in sizes), initial=0))
        block, address = allocate(starts[-1])
        return [Memory(block[at : at + size], address + 4 * at, False) for at, size in zip(starts, sizes, strict=False)]

    @staticmethod
    def zeros(size: int) -> Memory:
        return Memory(*allocate(size), reusable=False)

    @staticmethod
    def of(array: Array) -> Memory:
        """The array's own memory if kernels can use it as it is, or else a copy."""
        flat = np.require(array, np.float32, ["C", "ALIGNED", "WRITEABLE"]).reshape(-1)
        return Memory(flat, flat.ctypes.data, reusable=False)

    def copy(self) -> Memory:
        twin = Memory.empty(self.size)
        twin.array[...] = self.array
        return twin

    def holds_the_same(self, other: Memory) -> bool:
        return np.array_equal(self.array.view(np.uint32), other.array.view(np.uint32))


def allocate(size: int) -> tuple[Array, int]:
    """Zeros that start on a cache line, and their address. Pages cost nothing until they are touched."""
    try:
        raw = np.zeros(size + _ALIGNMENT // 4, np.float32)
    except (MemoryError, ValueError) as error:
        raise CaffeError(
            f"out of memory: {4 * size / 2**30:.1f} GiB are needed at once; try a smaller batch"
        ) from error
    skipped = -raw.ctypes.data % _ALIGNMENT
    return raw[skipped // 4 :][:size], raw.ctypes.data + skipped


class Value:
    """Memory that is never written again, and belongs to no other Value. `serial` stands for its content."""

    __slots__ = ("__weakref__", "layout", "memory", "serial")
    _serials = itertools.count()

    def __init__(self, memory: Memory, layout: Layout = None) -> None:
        self.memory, self.layout, self.serial = memory, layout, next(self._serials)

    def converted(self, layout: Layout) -> Value:
        """The same elements in another layout."""
        if layout == self.layout:
            return self
        if layout is not None and self.layout is not None:
            return self.converted(None).converted(layout)
        shape = layout or self.layout or ()
        result = Value(Memory.empty(self.memory.size), layout)
        result._as_array(shape)[...] = self._as_array(shape)
        return result

    def _as_array(self, shape: tuple[int, ...]) -> Array:
        flat = self.memory.array[: np.prod(shape)]
        if self.layout is None:
            return flat.reshape(shape)
        return np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
