"""Caffe's Blob."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine.memory import Array, Layout, Loaded, Memory, Value
from caffelite.engine.storage import Storage
from caffelite.errors import ShapeError
from caffelite.ir.dtypes import F64, DType
from caffelite.ir.sizes import Size
from caffelite.ir.tensor import Shape
from caffelite.proto import decode_blob, encode_blob

if TYPE_CHECKING:
    from caffelite.proto.caffe_pb2 import BlobProto

MOST_AXES = 32
MOST_PIXELS = 80_000_000  # of an image that is decoded or resized, since a small file can claim any size
MOST_ELEMENTS = 2**31 - 1


class _Unshaped(tuple[int, ...]):
    """The shape of a blob that was never given one. It has no axes, like a scalar's, but no element either."""


class _Deferred(NamedTuple):
    make: Callable[[], Array]
    dtype: DType

    def resolve(self, storage: int, layout: Layout) -> Value:
        return Value(Memory.of(self.make(), self.dtype))


def checked_shape(dims: Iterable[SupportsIndex]) -> Shape:
    shape = tuple([size if type(size) is Size else operator.index(size) for size in dims])
    if len(shape) > MOST_AXES:
        raise ShapeError(f"a blob has at most {MOST_AXES} axes, not {len(shape)}")
    if [size for size in shape if size < 0]:
        raise ShapeError(f"shape {shape} has a negative size")
    if prod(filter(None, shape)) > MOST_ELEMENTS:
        raise ShapeError(f"shape {shape} is too large: a blob holds at most {MOST_ELEMENTS:,} elements")
    return shape


def _whole(size: Any) -> Any:
    """A size such as `height / 2` was an int in Python 2."""
    return int(size) if isinstance(size, float | np.floating) and size.is_integer() else size


class Blob:
    """An N-dimensional array of float32 `data`, with a `diff` of the same shape for its gradient."""

    __slots__ = ("__dict__", "__weakref__", "channels_last", "data_storage", "diff_storage", "shape", "wiring")
    rewirings: ClassVar[int] = 0
    """The sum of all blobs' `wiring`. While it stands still, a pass need not look at those."""

    def __init__(self, *dims: SupportsIndex | Iterable[SupportsIndex]) -> None:
        self.shape: Shape = _Unshaped()
        self.data_storage, self.diff_storage = Storage(), Storage()
        self.channels_last = False
        """Whether only traced layers use it, so that the engine may keep it in the layout that they prefer."""
        self.wiring = 0
        """How often it has been `rewired`."""
        if dims:
            self.reshape(*dims)

    def __repr__(self) -> str:
        return f"Blob({', '.join(map(str, self.shape))})"

    def reshape(self, *dims: SupportsIndex | Iterable[SupportsIndex]) -> None:
        """Take the sizes one by one or as a sequence. The flat content stays if it fits, and is otherwise zeroed."""
        together = len(dims) == 1 and type(dims[0]) is not int and np.iterable(dims[0])
        sizes = tuple(dims[0]) if together else dims  # type: ignore[arg-type]
        if sizes != self.shape or not sizes:
            self.shape = checked_shape(map(_whole, sizes))

    def reshape_like(self, other: Blob) -> None:
        self.shape = other.shape

    @property
    def count(self) -> int:
        return 0 if type(self.shape) is _Unshaped else prod(self.shape)

    @property
    def array_shape(self) -> Shape:
        """The shape of `data` and `diff`."""
        shape = self.shape
        return (0,) if type(shape) is _Unshaped else shape

    @property
    def data(self) -> Array:
        """A writable view, which stays current through later passes for as long as the blob does not outgrow it."""
        return self.data_storage.array(self)

    @property
    def diff(self) -> Array:
        return self.diff_storage.array(self)

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ShapeError(f"num, channels, height and width are for at most 4 axes, but the shape is {self.shape}")
        return self.shape[axis] if axis < len(self.shape) else 1

    num = property(lambda self: self._legacy_size(0))
    channels = property(lambda self: self._legacy_size(1))
    height = property(lambda self: self._legacy_size(2))
    width = property(lambda self: self._legacy_size(3))

    def shape_string(self) -> str:
        return " ".join([*map(str, self.shape), f"({self.count})"])

    def assign(self, values: ArrayLike) -> None:
        """`data[...] = values`, but quicker."""
        self.data_storage.assign(self.shape, values)

    def adopt(self, array: Array) -> None:
        """Take an array's shape, and its memory as the data. The caller must not use the array again."""
        if array.shape != self.shape or not array.ndim:
            self.reshape(*array.shape)
        self.data_storage.put(Value(Memory.of(array, self.data_storage.dtype)), array.size)

    def adopt_weights(self, array: Array) -> None:
        """Like `adopt`, for an array of its shape. Once passes have packed it, it is freed until somebody reads it."""
        self.data_storage.put(Loaded(Memory.of(array, self.data_storage.dtype)), array.size)

    def promote(self, dtype: DType) -> None:
        """Hold the data and the diff in this dtype from now on, if it is wider than theirs."""
        self.data_storage.promote(dtype)
        self.diff_storage.promote(dtype)

    def defer(self, make: Callable[[], Array]) -> None:
        """Let the data be `make()`, which is not called if something else overwrites the data first."""
        self.data_storage.put(_Deferred(make, self.data_storage.dtype), self.count)

    def peek(self, *, diff: bool = False) -> Array:
        """A copy of the data or diff. Unlike a writable view, it leaves what is derived from the blob valid."""
        return (self.diff_storage if diff else self.data_storage).peek(self.array_shape)

    def copy_from(self, other: Blob) -> None:
        """Take another blob's shape and data. Nothing is copied until one of the two is written."""
        self.shape = other.shape
        if self.data_storage.dtype == other.data_storage.dtype:
            self.data_storage.put(other.data_storage.value(other.count, None), self.count)
        else:
            self.assign(other.peek())

    def share_data(self, other: Blob) -> None:
        self.data_storage = self._shared(self.data_storage, other, other.data_storage)

    def share_diff(self, other: Blob) -> None:
        self.diff_storage = self._shared(self.diff_storage, other, other.diff_storage)

    def rewired(self) -> None:
        """Note that it has another storage or another place in a layer, so that the passes with it are traced anew."""
        self.wiring += 1
        Blob.rewirings += 1

    def _shared(self, mine: Storage, other: Blob, theirs: Storage) -> Storage:
        if self.count != other.count:
            raise ShapeError(f"blobs of shapes {self.shape} and {other.shape} cannot share their elements")
        if mine is not theirs:
            theirs.shared = True
            self.rewired()
        return theirs

    def from_proto(self, proto: BlobProto, reshape: bool = True) -> None:
        stored = decode_blob(proto)
        if reshape:
            self.reshape(*stored.data.shape)
        elif not stored.fits(self.shape):
            raise ShapeError(f"a stored blob of shape {stored.data.shape} does not fit shape {self.shape}")
        self.assign(stored.data.reshape(self.shape))
        if stored.diff is not None:
            self.diff_storage.assign(self.shape, stored.diff.reshape(self.shape))

    def to_proto(self, write_diff: bool = False, into: BlobProto | None = None) -> BlobProto:
        diff = self.peek(diff=True) if write_diff else None
        return encode_blob(self.peek(), diff, into, double=self.data_storage.dtype == F64)
