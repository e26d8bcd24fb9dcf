"""Images as a kernel takes them, and the short way there from a batch of records that differ only in content."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels, parse_datum
from caffelite.errors import DataError
from caffelite.proto.caffe_pb2 import Datum

_LONGEST_TAIL = 16  # bytes: a negative label and `encoded: false`


class Located(NamedTuple):
    """C-contiguous images of one type. They stay where they are for as long as `owners` lives."""

    addresses: NDArray[np.int64]
    shapes: NDArray[np.int64]  # a row for each image, or one for all
    dtype: Any
    owners: object


def locate(images: Sequence[Pixels]) -> Located:
    dtype = np.uint8 if all(image.dtype == np.uint8 for image in images) else np.float32
    arrays = [np.ascontiguousarray(image, dtype) for image in images]
    addresses = np.array([array.ctypes.data for array in arrays], np.int64)
    return Located(addresses, np.array([array.shape for array in arrays], np.int64), dtype, arrays)


def locate_in_records(values: Sequence[bytes]) -> tuple[Located, list[int]] | None:
    """The pixels, uncopied, and the labels, if all records are raw bytes of one shape as Caffe's tools lay them out.

    Such a record is a head (the shape, and the length of the pixels), the pixels, and a tail (the label).
    """
    try:
        first = parse_datum(values[0])
        shape = first.channels, first.height, first.width
        if first.encoded or min(shape) < 1 or len(first.data) != shape[0] * shape[1] * shape[2]:
            return None
        head, end = _layout(*shape)
        labels = [_label(value[end:]) for value in values if 0 <= len(value) - end <= _LONGEST_TAIL]
    except DataError:
        return None
    if len(labels) < len(values) or not all(map(bytes.startswith, values, repeat(head))):
        return None
    pointers = (ctypes.c_char_p * len(values))()
    pointers[:] = list(values)
    return Located(
        np.frombuffer(memoryview(pointers), np.int64) + len(head), np.array([shape]), np.uint8, values
    ), labels


@lru_cache(256)
def _layout(channels: int, height: int, width: int) -> tuple[bytes, int]:
    """The head of such a record, and where its pixels end."""
    size = channels * height * width
    record = Datum(channels=channels, height=height, width=width, data=bytes(size)).SerializeToString()
    return record[:-size], len(record)


@lru_cache(32768)
def _label(tail: bytes) -> int:
    datum = parse_datum(tail)
    if datum.encoded or any(field.name not in ("label", "encoded") for field, _ in datum.ListFields()):
        raise DataError("The tail holds more than a label")
    return int(datum.label)
