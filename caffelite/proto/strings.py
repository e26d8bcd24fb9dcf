"""Strings that are not UTF-8: bytes in Caffe's files, and text with `encoding`'s stand-ins in our messages."""

import codecs
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from caffelite.encoding import has_stand_ins, to_bytes, to_text
from caffelite.proto import wire

M = TypeVar("M", bound=Message)

# An escaped backslash, or a run of escapes for bytes beyond ASCII.
_ESCAPES = re.compile(r"\\\\|((?:\\[23][0-7]{2}|\\x[89a-fA-F][0-9a-fA-F])+)")


def decode_prototxt(content: str | bytes) -> str:
    """A prototxt that protobuf can parse, whether its bytes stand as they are or, as Caffe writes them, as escapes."""

    def unescaped(match: re.Match[str]) -> str:
        return to_text(codecs.decode(match[1], "unicode_escape").encode("latin-1")) if match[1] else match[0]

    text = to_text(content)
    return _ESCAPES.sub(unescaped, text) if "\\" in text else text


def decode_strings(message: M) -> M:
    """Turn into text, in place, the strings that protobuf gives as bytes."""
    for owner, field, strings in _string_fields(message):
        if any(isinstance(string, bytes) for string in strings):
            _store(owner, field, [to_text(string).encode() for string in strings])
    return message


def with_encoded_strings(message: M) -> M:
    """The message as Caffe must find it in a file. It is a copy only if it has any stand-ins."""
    texts = (string for _, _, strings in _string_fields(message) for string in strings if isinstance(string, str))
    if not any(map(has_stand_ins, texts)):
        return message
    message = decode_strings(copy.deepcopy(message))
    for owner, field, strings in _string_fields(message):
        _store(owner, field, list(map(to_bytes, strings)))
    return message


def _string_fields(message: Message) -> Iterator[tuple[Message, Any, Sequence[Any]]]:
    """Each string field that is set, at any depth, with the message that has it and its values."""
    for field, value in message.ListFields():
        values = value if field.is_repeated else [value]
        if field.type == field.TYPE_STRING:
            yield message, field, values
        elif field.message_type:
            for part in values:
                yield from _string_fields(part)


def _store(message: Message, field: Any, strings: Sequence[bytes]) -> None:
    """Protobuf refuses to assign bytes that are not UTF-8, but it parses them."""
    message.ClearField(field.name)
    message.MergeFromString(b"".join(wire.sized_field(field.number, memoryview(string)) for string in strings))
