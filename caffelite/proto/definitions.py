"""Nets, solvers and layers from a path, from prototxt text or from a message."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from caffelite.errors import DefinitionError, blaming
from caffelite.files import StrPath
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter
from caffelite.proto.copying import copy_by_name
from caffelite.proto.lenient import Skipped, parse_leniently
from caffelite.proto.outline import outline
from caffelite.proto.spellings import rewrite_layer, rewrite_spellings
from caffelite.proto.strings import decode_prototxt, decode_strings
from caffelite.proto.text import parse_text, read_text
from caffelite.proto.upgrade import upgrade_in_place, upgrade_solver, upgrade_syntax

M = TypeVar("M", bound=Message)

Source = StrPath | bytes | Message

# A second line, `field: `, `field:"` or `field {`: the marks of a prototxt, which a mistyped path does not have.
_PROTOTXT = re.compile(r"""\n\s*\S|\w\s*:[\s"']|\w\s+[{<]""")


@dataclass(frozen=True)
class NetDefinition:
    """An upgraded net, and where it was written."""

    param: NetParameter
    origin: str
    lines: Sequence[int | None] = ()

    def where(self, index: int) -> str:
        """The file and line of `param.layer[index]`, as far as they are known."""
        line = self.lines[index] if index < len(self.lines) else None
        return f"{self.origin}:{line}" if line else self.origin


def read_net(source: Source) -> NetDefinition:
    return define(*_read(source, NetParameter))


def read_net_leniently(source: Source) -> tuple[NetDefinition, list[Skipped]]:
    """The net without the fields and values that the schema lacks, and those."""
    if isinstance(source, Message):
        return read_net(source), []
    origin, text = _text(source)
    net, skipped = parse_leniently(text, NetParameter, origin)
    if skipped and not net.layer and not net.layers:  # a file of another kind, which the strict reader names
        parse_text(text, NetParameter, origin)
    return define(net, origin, text, skipped), skipped


def define(net: NetParameter, origin: str, text: str, skipped: Sequence[Skipped] = ()) -> NetDefinition:
    """Upgrade in place a net that was parsed from this text. An old layer whose type was skipped gets it back."""
    with blaming(origin):
        written_as = upgrade_syntax(net)
    lost = {s.layer.text_of("name"): s.field.value for s in skipped if s.layer and s.is_layer_type}
    for layer in net.layer if lost else ():
        layer.type = layer.type or lost.get(layer.name) or ""
    spans = outline(text)
    lines = [spans[i].start[0] if spans and i is not None else None for i in written_as]
    definition = NetDefinition(net, origin, lines)
    rewrite_spellings(net, definition.where)
    return definition


def read_solver(source: Source) -> SolverParameter:
    solver, origin, _ = _read(source, SolverParameter)
    with blaming(origin):
        return upgrade_solver(solver)


def read_layer(source: str | Message) -> LayerParameter:
    """One layer, from a message or from its fields as text, with or without `layer { }` around them."""
    if isinstance(source, Message) or not outline(source):
        layer = parse_text(source, LayerParameter) if isinstance(source, str) else _read(source, LayerParameter)[0]
        rewrite_layer(layer)
        return layer
    net = parse_text(source, NetParameter)
    upgrade_in_place(net)
    if len(net.layer) != 1:
        raise DefinitionError(f"expected one layer, but the text defines {len(net.layer)}.")
    return net.layer[0]


def _read(source: Source, message_type: type[M]) -> tuple[M, str, str]:
    """A message of our own, a name for its source, and its text if it had any."""
    if isinstance(source, Message):
        if source.DESCRIPTOR.name != message_type.__name__:
            raise DefinitionError(f"expected a {message_type.__name__}, but got a {source.DESCRIPTOR.name}.")
        message = message_type()
        copy_by_name(source, message)
        if message_type is not LayerParameter:  # a layer is mostly part of a net that has been read
            decode_strings(message)
        return message, f"<{message_type.__name__}>", ""
    origin, text = _text(source)
    return parse_text(text, message_type, origin), origin, text


def _text(source: StrPath | bytes) -> tuple[str, str]:
    """A name for a prototxt that is given by its path or as text, and the text."""
    if isinstance(source, bytes):
        source = os.fsdecode(source)
    if isinstance(source, str) and _PROTOTXT.search(source) and not os.path.exists(source):  # noqa: PTH110
        return "<text>", decode_prototxt(source)  # (Path.exists would raise on a name this long)
    return os.fspath(source), read_text(source)
