"""Messages in prototxt form, with errors that say where and what to write instead."""

import io
import os
import re
from typing import Any, TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from caffelite import plugins
from caffelite.encoding import to_bytes
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.files import StrPath, read_bytes, write_bytes
from caffelite.proto import blocks, caffe_pb2
from caffelite.proto.diagnosis import check_text, foreign_text, placeholder_in
from caffelite.proto.forks import fork_of, fork_of_field
from caffelite.proto.outline import outline
from caffelite.proto.spellings.lists import respell_lists
from caffelite.proto.strings import decode_prototxt

M = TypeVar("M", bound=Message)

AnyDescriptor = Any
"""A message's descriptor, whose class depends on how protobuf is built."""

_SCHEMA = caffe_pb2.DESCRIPTOR


def read_text(path: StrPath) -> str:
    return decode_text(read_bytes(path), os.fsdecode(path))


def decode_text(content: bytes, origin: str) -> str:
    check_text(content, origin)
    return decode_prototxt(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape").read())


def write_text(path: StrPath, message: Message) -> None:
    write_bytes(path, to_bytes(blocks.plain(text_format.MessageToString(message))))


def parse_text(text: str, message_type: type[M], origin: str = "<text>") -> M:
    """Parse a prototxt as it is written, without upgrades. `origin` names it in errors."""
    message, text = message_type(), blocks.bracketed(text.removeprefix("\ufeff"))
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        if (respelled := respell_lists(text)) != text:
            return parse_text(respelled, message_type, origin)
        if plugins.import_installed(re.findall(r"""\btype\s*:\s*["'](\w+)""", text)):
            return parse_text(text, message_type, origin)
        raise DefinitionError(_explain(error, text, origin)) from None
    if missing := message.FindInitializationErrors():  # type: ignore[attr-defined]
        layer = re.match(r"layer\[(\d+)]\.(.*)", missing[0])
        place = _place(text, origin, *outline(text)[int(layer[1])].start) if layer else origin
        raise DefinitionError(f"{place}: the required field {layer[2] if layer else missing[0]} is missing.")
    return message


def _explain(error: text_format.ParseError, text: str, origin: str) -> str:
    line, column = error.GetLine(), error.GetColumn()
    if kind := foreign_text(text):
        return f"{origin} is {kind.name}, not a prototxt. {kind.advice}".strip()
    if line and (placeholder := placeholder_in(text.split("\n")[line - 1])):
        return f"{_place(text, origin, line, column)}: {placeholder}"
    position, cause = _missing_value(text, line or 1, column or 1) or ((line, column), cause_of(error))
    return f"{_place(text, origin, *position)}: {cause}"


def unknown_field(name: str, message: AnyDescriptor) -> str:
    """Say that a message has no such field, and what was probably meant."""
    name, message_name = blocks.bare_name(name), message.name
    complaint = f"unknown field '{name}' in {message_name}."
    if fork := fork_of_field(name, message_name):
        return f"{complaint} It comes from a fork of Caffe: {fork}. It is not supported."
    owners = [owner for owner, other in _SCHEMA.message_types_by_name.items() if name in other.fields_by_name]
    if message_name == "LayerParameter" and (types := [t for t, block in blocks.by_type.items() if block.name == name]):
        return f"{complaint} It belongs to layers of type {' or '.join(types)}."
    if message_name in ("NetParameter", "SolverParameter") and name == "item":
        return f"{complaint} This looks like a label map, which belongs in a label_map_file."
    if message_name == "LabelMap" and {"NetParameter", "SolverParameter"} & set(owners):
        return f"{complaint} This looks like a net or a solver, where a label map is expected."
    if message_name == "NetParameter" and "SolverParameter" in owners:
        return f"{complaint} This looks like a solver, where a net is expected."
    if message_name == "SolverParameter" and "NetParameter" in owners:
        return f"{complaint} This looks like a net, where a solver is expected."
    if message_name == "NetParameter" and "LayerParameter" in owners:
        return f"{complaint} It belongs inside a layer: check the braces above it."
    if message_name == "LayerParameter" and name == "layer":
        return f"{complaint} The layer above it lacks a closing brace."
    if message_name == "LayerParameter" and "V1LayerParameter" in owners:
        return f"{complaint} It belongs to the old `layers` syntax; write param {{ lr_mult: ... decay_mult: ... }}."
    fields = message.fields_by_name
    homes = [home for home, field in fields.items() if field.message_type and field.message_type.name in owners]
    if homes:
        return f"{complaint} It belongs inside {' or '.join(homes)}."
    return complaint + did_you_mean(name, fields)


def _place(text: str, origin: str, line: int | None, column: int | None) -> str:
    if line is None:
        return origin
    position = (line, column or 1)
    around = [span for span in outline(text) if span.start <= position <= (span.end or position)]
    return f"{origin}:{line}: layer '{around[0].name}'" if around and around[0].name else f"{origin}:{line}"


def _missing_value(text: str, line: int, column: int) -> tuple[tuple[int, int], str] | None:
    """The position of a field without a value, if that is what stopped the parser here, at whatever follows it."""
    lines = text.split("\n")
    offset = sum(map(len, lines[: line - 1])) + line + column - 2
    before, after = text[:offset].rstrip(), text[offset:]
    if (field := re.search(r"(\w+)\s*:$", before[-100:])) and re.match(r"\s*(\w+\s*[:{](?![/\\])|}|$)", after):
        return (before.count("\n") + 1, len(before.rpartition("\n")[2])), f"{field[1]} has no value."
    return None


def cause_of(error: text_format.ParseError) -> str:
    """What protobuf's complaint means to the person who wrote the text."""
    # Protobuf starts with the position and, at times, the whole line, which may be the whole net.
    cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
    if re.match(r'Message type .* has no field named "\d', cause):
        return "a number has no commas or spaces in it, and a point before its decimals."
    if "unicodeescape" in cause:
        return "a backslash in quotes starts an escape. Write paths with forward slashes."
    if match := re.match(r'Message type "([\w.]+)" has no field named "(.*)"', cause):
        return unknown_field(match[2], _SCHEMA.pool.FindMessageTypeByName(match[1]))
    if match := re.match(r'Extension "(.*)" not registered', cause):
        return unknown_field(match[1], _SCHEMA.message_types_by_name["LayerParameter"])
    if match := re.match(r'Message type "[\w.]*?(\w+)" should not have multiple "[\w.]*?(\w+)"', cause):
        return repeated_field(match[2], match[1])
    if match := re.match(r'Enum type "([\w.]+)" has no value named (.*)\.', cause):
        return _unknown_value(match[2], match[1])
    if match := re.match(r"Expected string but found: '(\w+)'", cause):
        return f'expected text in quotes, but found {match[1]}. Did you mean "{match[1]}"?'
    return cause[:200]


def repeated_field(name: str, message_name: str) -> str:
    complaint = f'{message_name} should not have multiple "{name}" fields.'
    fork = fork_of_field(name, message_name)
    return f"{complaint} A list of them comes from a fork of Caffe: {fork}. It is not supported." if fork else complaint


def _unknown_value(value: str, full_name: str) -> str:
    enum = _SCHEMA.pool.FindEnumTypeByName(full_name)
    enum_name = full_name.removeprefix("caffe.") if enum.file is _SCHEMA else enum.name
    complaint = f"{value} is not a value of {enum_name}."
    known = list(enum.values_by_name)
    if enum_name != "V1LayerParameter.LayerType":
        return f"{complaint} Write one of {', '.join(known)}, without quotes."
    if fork := fork_of(value):
        return f"{complaint} It comes from a fork of Caffe: {fork}. It is not supported."
    if value.startswith(('"', "'")):
        return f"{complaint} A quoted type belongs in a `layer` block, not in the old `layers`."
    return complaint + did_you_mean(value, known)
