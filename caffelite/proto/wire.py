"""Protobuf's binary encoding, for arrays too large to pass through a message value by value."""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
LONGEST_HEADER = 20  # bytes: two varints


class Field(NamedTuple):
    number: int
    kind: int
    payload: memoryview
    whole: memoryview  # the payload with its tag and size


def fields(message: memoryview) -> Iterator[Field]:
    """The fields of an encoded message, as views on it."""
    end = 0
    while (start := end) < len(message):
        number, kind, payload, end = _header(message, start)
        if end > len(message):
            raise DecodeError("unfinished field")
        yield Field(number, kind, message[payload:end], message[start:end])


def field_size(head: bytes) -> int:
    """The length of the whole field that starts with these `LONGEST_HEADER` bytes."""
    if not head:
        raise DecodeError("no field")
    return _header(memoryview(head), 0)[-1]


def payloads(message: memoryview, number: int) -> list[memoryview]:
    """The strings or messages stored under one field number."""
    return [field.payload for field in fields(message) if (field.number, field.kind) == (number, SIZED)]


def sized_field(number: int, payload: memoryview) -> bytes:
    """Encode a string, a message or a packed array."""
    return _varint(number * 8 + SIZED) + _varint(payload.nbytes) + payload


def _header(message: memoryview, start: int) -> tuple[int, int, int, int]:
    """A field's number and kind, and where its payload starts and ends."""
    tag, payload = (first, start + 1) if (first := message[start]) < 0x80 else _read_varint(message, start)
    number, kind = divmod(tag, 8)
    if kind == VARINT:
        _, end = _read_varint(message, payload)
    elif kind == SIZED:
        size, payload = _read_varint(message, payload)
        end = payload + size
    elif kind in (FIXED32, FIXED64):
        end = payload + (4 if kind == FIXED32 else 8)
    else:
        raise DecodeError("unknown wire type")
    if number == 0:
        raise DecodeError("broken field")
    return number, kind, payload, end


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    if start < len(message) and (value := message[start]) < 0x80:
        return value, start + 1
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("unfinished number")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
