"""Arrays to and from BlobProto."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.errors import FormatError
from caffelite.proto import wire
from caffelite.proto.caffe_pb2 import BlobProto

_LEGACY_AXES = ("num", "channels", "height", "width")
_MAX_AXES = 32


@dataclass(frozen=True, eq=False)
class StoredBlob:
    """A blob as a file holds it. Its arrays may be read-only, unaligned views on the file's bytes.

    They are float64 if they were stored so.
    """

    data: NDArray[np.float32]
    diff: NDArray[np.float32] | None = None
    legacy: bool = False  # shaped by num, channels, height and width

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it may be loaded into a blob of this shape. A legacy 1x1x1xN fits (N,); a modern 1xN does not."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.data.shape == (*padding, *shape)


@dataclass(frozen=True)
class StoredLayer:
    name: str
    blobs: list[StoredBlob]
    numbers: tuple[int, ...] = ()  # which of the layer's blobs these are, if the file numbers them


def decode_blob(proto: BlobProto, values: NDArray[Any] | None = None) -> StoredBlob:
    """The arrays in `proto`. If its data was taken out beforehand, `values` is that data."""
    legacy = any(field.name in _LEGACY_AXES for field, _ in proto.ListFields())
    shape = tuple(getattr(proto, axis) for axis in _LEGACY_AXES) if legacy else tuple(proto.shape.dim)
    dtype: Any = np.float64 if proto.double_data else np.float32
    data = np.asarray((proto.double_data or proto.data) if values is None else values, dtype)
    diff = proto.double_diff or proto.diff
    if not shape and not data.size:
        shape = (0,)  # Caffe saved a blob that was never shaped
    return StoredBlob(_shaped(data, shape), _shaped(np.asarray(diff, dtype), shape) if diff else None, legacy)


def encode_blob(
    data: ArrayLike, diff: ArrayLike | None = None, into: BlobProto | None = None, *, double: bool = False
) -> BlobProto:
    """Store the arrays as float32, or as `double`, in a new BlobProto, or in place of what `into` holds."""
    proto = BlobProto() if into is None else into
    proto.Clear()
    proto.shape.dim.extend(np.shape(data))
    for name, array in ("data", data), ("diff", diff):
        if array is not None:
            number = BlobProto.DESCRIPTOR.fields_by_name["double_" * double + name].number
            # Merging an encoded field is a memcpy, whereas `extend` makes a Python float of each value.
            proto.MergeFromString(wire.sized_field(number, np.asarray(array, "<f8" if double else "<f4").ravel().data))
    return proto


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**31:
        raise FormatError(f"a blob has the impossible shape {shape}")


def _shaped(values: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32]:
    check_shape(shape)
    if values.size != math.prod(shape):
        raise FormatError(f"a blob of shape {shape} holds {values.size} values instead of {math.prod(shape)}")
    return values.reshape(shape)
