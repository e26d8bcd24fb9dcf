"""Images as a kernel takes them, and the short way there from records that hold bytes or floats.

Protobuf would make a Python object of each record, which takes longer than all else that a small one needs. So a
kernel reads the fields of a Datum. It leaves whatever it does not know to protobuf, which can say what is wrong.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels
from caffelite.db.store import Pieces
from caffelite.jit import Int, Var, Words, loop, when
from caffelite.jit.byte_view import ByteView
from caffelite.jit.control import repeating
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to
from caffelite.proto.wire import FIXED32, SIZED, VARINT

_ADDRESS, _CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOAT_DATA, _ENCODED, _FOREIGN = _COLUMNS = range(9)
"""What is found in a record. From 1 to 7 these are Datum's field numbers, and an array stands for its length.

A record is foreign if it is not a plain Datum, or is not like the first.
"""
_FLOAT_TAG = _FLOAT_DATA << 3 | FIXED32
_LONGEST_VARINT = 10
_BYTES_HEADER = bytes.__basicsize__ - 1  # from the `id` of a bytes object to its content; ctypes is ten times slower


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


def locate_in_records(values: Pieces) -> tuple[Located, NDArray[np.int32]] | None:
    """The pixels and the labels, if all records are Datums of one shape and type that are not encoded."""
    count = len(values)
    holders = np.fromiter(map(id, values.holders), np.int64, len(values.holders)) + _BYTES_HEADER
    starts, sizes = holders[values.homes] + values.starts, np.ascontiguousarray(values.sizes)
    table = np.zeros((count, len(_COLUMNS)), np.int64)
    floats = np.empty(values.sizes.sum(), np.uint8)  # its pages cost nothing unless there are floats
    call_alone(_read_datums, (), *(array.ctypes.data for array in (starts, sizes, table, floats)), count)

    _, channels, height, width, data, _, float_data, encoded, _ = table[0].tolist()
    is_whole = min(channels, height, width) > 0 and sorted([data, float_data]) == [0, channels * height * width]
    if encoded or not is_whole or table[:, _FOREIGN].any():
        return None
    shapes, dtype = table[:1, _CHANNELS : _WIDTH + 1], np.uint8 if data else np.float32
    return Located(table[:, _ADDRESS], shapes, dtype, (values, floats)), table[:, _LABEL].astype(np.int32)


def _read_datums(starts: Int, sizes: Int, table: Int, floats: Int, count: Int) -> None:
    """Fill a row of the table for each record's address and size. Floats lie between tags, so they are copied out."""
    next_float, first = Var(floats), Words(pointer_to(table))
    for number in loop(count):
        start, size = Words(pointer_to(starts))[number], Words(pointer_to(sizes))[number]
        record, row = _Reader(start, start + size), first.at(number * len(_COLUMNS))
        row[_ADDRESS] = next_float.value
        with repeating() as go_on_if:
            go_on_if(record.at.value < record.end)
            _read_field(record, row, next_float)
        is_foreign = record.at.value > record.end
        for column in _CHANNELS, _HEIGHT, _WIDTH, _DATA, _FLOAT_DATA, _ENCODED:
            is_foreign |= ~row[column].equals(first[column])
        with when(is_foreign):
            row[_FOREIGN] = 1


class _Reader:
    """A place in a record. It reads nothing beyond the end, and stays beyond the end once it has met a mistake."""

    def __init__(self, start: Int, end: Int) -> None:
        self.at, self.end = Var(start), end

    def give_up(self) -> None:
        self.at.value = self.end + 1

    def byte(self) -> Int:
        value, at = Var(Int.of(0)), self.at.value
        with when(at < self.end):
            value.value = _at(at)[0]
        self.at.value = at + 1
        return value.value

    def varint(self) -> Int:
        value, weight, start = Var(Int.of(0)), Var(Int.of(1)), self.at.value
        with repeating() as go_on_if:
            byte = self.byte()
            value.value += (byte & 0x7F) * weight.value
            weight.value *= 0x80
            go_on_if(byte > 0x7F)
        with when(self.at.value - start > _LONGEST_VARINT):
            self.give_up()
        return value.value


def _read_field(record: _Reader, row: Words, next_float: Var[Int]) -> None:
    tag = record.byte()
    is_float, is_data = tag.equals(_FLOAT_TAG), tag.equals(_DATA << 3 | SIZED)
    is_number = tag.equals(_CHANNELS << 3 | VARINT)
    for field in _HEIGHT, _WIDTH, _LABEL, _ENCODED:
        is_number |= tag.equals(field << 3 | VARINT)

    with when(is_float):
        row[_FLOAT_DATA] += _copy_floats(record, next_float)
    with when(is_data):
        length = row[_DATA] = record.varint()
        row[_ADDRESS] = start = record.at.value
        record.at.value = ((length > 0) & (length <= record.end - start)).select(start + length, record.end + 1)
    with when(is_number):
        row[tag // 8] = record.varint()
    with when(~(is_float | is_data | is_number)):
        record.give_up()


def _copy_floats(record: _Reader, next_float: Var[Int]) -> Int:
    """Copy the float whose tag has just been read and those that follow it at once, and return their count."""
    first = next_float.value
    with repeating() as go_on_if:
        start = record.at.value
        record.at.value = after = start + 4
        go_on_if(after <= record.end)
        _at(next_float.value).copy_from(_at(start), 4)
        next_float.value += 4
        go_on_if(after < record.end)
        go_on_if(_at(after)[0].equals(_FLOAT_TAG))
        record.at.value = after + 1
    return (next_float.value - first) // 4


def _at(address: Int) -> ByteView:
    return ByteView(pointer_to(address))
