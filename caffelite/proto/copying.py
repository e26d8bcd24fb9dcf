"""Copying between messages of different schemas, by field name."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from caffelite.encoding import to_text
from caffelite.errors import DefinitionError
from caffelite.proto import blocks
from caffelite.proto.text import unknown_field


def assign(message: Message, name: str, value: Any) -> None:
    """Set a field of any kind. A repeated field is extended, by a single value too."""
    field = message.DESCRIPTOR.fields_by_name[name]
    if field.type == field.TYPE_STRING and isinstance(value, str | bytes):
        value = to_text(value)
    if field.is_repeated:
        many = isinstance(value, Sequence) and not isinstance(value, str)
        getattr(message, name).extend(value if many else [value])
    elif field.message_type:
        getattr(message, name).CopyFrom(value)
    else:
        setattr(message, name, value)


def copy_by_name(source: Message, target: Message) -> None:
    """Fill `target` from a message of another caffe.proto, whose field numbers may mean other things."""
    if source.DESCRIPTOR is target.DESCRIPTOR or target.DESCRIPTOR.name == "BlobProto":
        target.MergeFromString(source.SerializePartialToString())
        return
    target.SetInParent()
    declared = blocks.by_type.get(getattr(source, "type", "")) if target.DESCRIPTOR.name == "LayerParameter" else None
    for field, value in source.ListFields():
        if declared and field.name == declared.name:
            copy_by_name(value, target.Extensions[declared])  # type: ignore[index]
            continue
        if field.name not in target.DESCRIPTOR.fields_by_name:
            raise DefinitionError(unknown_field(field.name, target.DESCRIPTOR))
        for item in value if field.is_repeated else [value]:
            if field.message_type:
                part = getattr(target, field.name)
                copy_by_name(item, part if isinstance(part, Message) else part.add())
                continue
            try:
                assign(target, field.name, field.enum_type.values_by_number[item].name if field.enum_type else item)
            except (TypeError, ValueError) as error:
                raise DefinitionError(f"{field.full_name} has a value that Caffe does not know: {error}") from error
