"""Reading a prototxt past what the schema does not know, with a list of all that was left out."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from caffelite.errors import DefinitionError, warn
from caffelite.proto import blocks
from caffelite.proto.diagnosis import placeholder_in
from caffelite.proto.spellings.lists import respell_lists
from caffelite.proto.syntax import Field, read_fields, replaced
from caffelite.proto.text import cause_of, parse_text, repeated_field, unknown_field

M = TypeVar("M", bound=Message)

_MOST_NAMED = 8


class Skipped(NamedTuple):
    """A field that was left out: the schema lacks it, or lacks its value, or takes it only once."""

    kind: Literal["field", "value", "repeat"]
    field: Field
    owner: str
    """The name of the message that it is in."""
    layer: Field | None
    complaint: str

    @property
    def is_layer_type(self) -> bool:
        """Whether it is the type of an old `layers` block, which the schema lists as an enum."""
        return (self.owner, self.field.name) == ("V1LayerParameter", "type")


def parse_leniently(text: str, message_type: type[M], origin: str = "<text>") -> tuple[M, list[Skipped]]:
    """What `parse_text` would give without the fields that it refuses, and those fields. Broken syntax still raises."""
    try:
        return parse_text(text, message_type, origin), []
    except DefinitionError:
        text, skipped = sift(text, message_type)
    return parse_text(text, message_type, origin), skipped


def sift(text: str, message_type: type[Message]) -> tuple[str, list[Skipped]]:
    """The text with blanks in the place of the fields that the schema refuses, and those fields."""
    text = respell_lists(blocks.bracketed(text.removeprefix("\ufeff")))
    skipped = list(_refused(read_fields(text), message_type.DESCRIPTOR, None))  # type: ignore[arg-type]
    spans = [(skip.field.start, skip.field.end) for skip in skipped]
    return replaced(text, [(start, end, re.sub(r".", " ", text[start:end])) for start, end in spans]), skipped


def warn_of(skipped: Sequence[Skipped], origin: str) -> None:
    """Warn once of all that was left out, if anything was."""
    if names := list(dict.fromkeys(skip.field.name for skip in skipped if not skip.is_layer_type)):
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        warn(f"{origin}: left out unknown fields or values: {listed}. `caffelite doctor` explains each.")


def _refused(block: Field, message: Descriptor, layer: Field | None) -> Iterator[Skipped]:
    seen = set()
    declared = blocks.by_type.get(block.text_of("type")) if message.name == "LayerParameter" else None
    for field in block.fields:
        is_declared = declared and field.name == f"[{declared.full_name}]"
        known = declared if is_declared else message.fields_by_name.get(field.name)
        if known is None:
            yield Skipped("field", field, message.name, layer, unknown_field(field.name, message))
        elif field.name in seen and not known.is_repeated:
            yield Skipped("repeat", field, message.name, layer, repeated_field(known.name, message.name))
        elif field.value is None and known.message_type:
            is_layer = layer is None and field.name in ("layer", "layers")
            yield from _refused(field, known.message_type, field if is_layer else layer)
        elif field.value is None:
            yield Skipped("value", field, message.name, layer, f"{field.name} takes a value, not a block.")
        elif complaint := _complaint(message, field.name, field.value):
            yield Skipped("value", field, message.name, layer, complaint)
        seen.add(field.name)


@lru_cache(maxsize=4096)
def _complaint(message: Descriptor, name: str, value: str) -> str:
    """Why the field cannot have this value. It is empty if it can."""
    try:
        text_format.Parse(f"{name}: {value}", message_factory.GetMessageClass(message)())
    except text_format.ParseError as error:
        return placeholder_in(value) or cause_of(error)
    return ""
