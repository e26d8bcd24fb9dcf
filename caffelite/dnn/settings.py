"""A layer's settings as OpenCV holds them: in one flat table, whichever block each was written in."""

from contextlib import suppress
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.proto.syntax import Field

Settings = dict[str, list[Any]]
"""The values of each field. Those of a field that the schema lacks are text."""


def known_settings(message: Message) -> Settings:
    """Each field that is written in a layer's `..._param` blocks, at any depth."""
    settings: Settings = {}
    for field, value in message.ListFields():
        if isinstance(message, LayerParameter) and not field.name.endswith("_param"):
            continue
        values: list[Any] = list(value) if field.is_repeated else [value]
        if field.message_type:
            for inner in values:
                settings |= known_settings(inner)
        elif field.enum_type:
            settings[field.name] = [field.enum_type.values_by_number[number].name for number in values]
        else:
            settings[field.name] = [int(item) if isinstance(item, bool) else item for item in values]
    return settings


def unknown_settings(field: Field) -> Settings:
    """The same for a field that the schema lacks."""
    if field.value is not None:
        return {field.name: [field.value.strip("\"'")]}
    return {name: values for inner in field.fields for name, values in unknown_settings(inner).items()}


def fill(block: Message, settings: Settings) -> None:
    """Give a block those of its fields that were written elsewhere in the layer."""
    written = {field.name for field, _ in block.ListFields()}
    for field in block.DESCRIPTOR.fields:
        if field.name not in written and not field.message_type:
            for value in settings.get(field.name, ()):
                with suppress(text_format.ParseError):  # the other block means something else by that name
                    text_format.Merge(f"{field.name}: {value}", block)
