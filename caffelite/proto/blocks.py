"""The `..._param` blocks that users declare for their own layer types.

Each becomes an extension of LayerParameter, so that it goes wherever a definition does. Protobuf writes the name of an
extension in brackets, which `bracketed` and `plain` put in and take out.
"""

import inspect
import re
import zlib
from enum import IntEnum
from typing import Any, ClassVar, get_args, get_origin

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import Message

from caffelite.errors import DefinitionError, blaming
from caffelite.proto import caffe_pb2, wire
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.proto.syntax import read_fields, replaced, walk

_POOL = caffe_pb2.DESCRIPTOR.pool
_SCALARS = {
    bool: FieldDescriptorProto.TYPE_BOOL,
    int: FieldDescriptorProto.TYPE_INT64,
    float: FieldDescriptorProto.TYPE_DOUBLE,
    str: FieldDescriptorProto.TYPE_STRING,
}
# Numbers come from names, so that a pickle still opens after its block has gained, lost or reordered fields.
_FIRST_NUMBER = 1 << 28
# A pool forgets nothing. Each time that a process declares a block differently, as notebooks do, takes a new number.
_REVISIONS = 256

by_type: dict[str, FieldDescriptor] = {}
"""The block of each layer type that has declared one."""
_required: dict[str, list[str]] = {}


class Block:
    """The settings of a layer type, as annotated names. One without a default must be given.

        class ShiftParameter(Block, name="shift_param"):
            by: int = 1

    A field is a bool, int, float, str, IntEnum, one of Caffe's messages, another Block, or a list of one of these.
    A Block that is only a field of another needs no name.
    """

    DESCRIPTOR: ClassVar[Descriptor]
    extension: ClassVar[FieldDescriptor | None] = None

    def __init_subclass__(cls, name: str = "") -> None:
        with blaming(cls.__name__):
            if name and not re.fullmatch(r"[a-zA-Z]\w*_param", name, re.ASCII):
                raise DefinitionError(f"a block's name is a word that ends in _param, not {name!r}")
            cls.DESCRIPTOR = _declare(cls)
            cls.extension = _extend(name, cls.DESCRIPTOR) if name else None


def settings_of(layer: LayerParameter, extension: FieldDescriptor) -> Message:
    """The block in this definition. It raises if a field without a default is not given."""
    block: Message = layer.Extensions[extension]  # type: ignore[index]
    if not layer.HasExtension(extension):  # type: ignore[arg-type]
        for field in wire.fields(memoryview(layer.SerializePartialToString())):
            if field.number // _REVISIONS == extension.number // _REVISIONS:
                block.MergeFromString(bytes(field.payload))
    _check_required(block, extension.name)
    return block


def bracketed(text: str, own: FieldDescriptor | None = None) -> str:
    """A prototxt with the declared blocks as protobuf spells them. `own` is the block of a layer that has no type."""
    if not own and not any(extension.name in text for extension in by_type.values()):
        return text
    edits = [
        (field.start, field.start + len(field.name), f"[{extension.full_name}]")
        for layer in walk(read_fields(text))
        if layer.name in ("", "layer") and (extension := by_type.get(layer.text_of("type"), own))
        for field in layer.fields
        if bare_name(field.name) == extension.name and text.startswith(field.name, field.start)
    ]
    return replaced(text, edits)


def plain(text: str) -> str:
    """Protobuf's text of a message, with the declared blocks spelled as Caffe's own are."""
    return re.sub(r"(?m)^( *)\[(?:\w+\.)?(\w+)\] \{$", r"\1\2 {", text)


def bare_name(name: str) -> str:
    return name.strip("[]").rpartition(".")[2]


def _check_required(block: Message, path: str) -> None:
    for name in _required.get(block.DESCRIPTOR.full_name, ()):
        if not block.HasField(name):
            raise DefinitionError(f"the required field {path}.{name} is missing.")
    for field, value in block.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                _check_required(part, f"{path}.{field.name}")


def _declare(block: type[Block]) -> Descriptor:
    """Add the class's message to the pool, in a package that is named after its content."""
    file = FileDescriptorProto()
    message, required = file.message_type.add(name=block.__name__), []
    annotations: dict[str, Any] = {}
    for base in reversed(block.__mro__):
        annotations |= inspect.get_annotations(base, eval_str=True) if base is not Block else {}
    for name, kind in annotations.items():
        with blaming(name):
            field = _add_field(file, message, name, kind)
            takes_default = field.label == field.LABEL_OPTIONAL and field.type != field.TYPE_MESSAGE
            if takes_default and hasattr(block, name):
                field.default_value = _default(getattr(block, name), kind)
            elif takes_default:
                required.append(name)
            elif hasattr(block, name):
                raise DefinitionError("a list or a block takes no default: it is empty unless it is given")
    file.name = file.package = f"declared_{zlib.crc32(file.SerializeToString()):08x}"
    try:
        declared: Descriptor = _POOL.AddSerializedFile(file.SerializeToString()).message_types_by_name[block.__name__]
    except TypeError as error:
        raise DefinitionError(f"protobuf cannot hold this block: {error}") from None
    _required[declared.full_name] = required
    return declared


def _add_field(file: FileDescriptorProto, message: DescriptorProto, name: str, kind: Any) -> FieldDescriptorProto:
    field = message.field.add(name=name, number=_number(name), label=FieldDescriptorProto.LABEL_OPTIONAL)
    if get_origin(kind) is list:
        field.label, (kind,) = field.LABEL_REPEATED, get_args(kind)
    if kind in _SCALARS:
        field.type = _SCALARS[kind]
    elif isinstance(kind, type) and issubclass(kind, IntEnum):
        scope = message.nested_type.add(name=f"Of_{name}")  # values share a scope with their enum's neighbours
        values = scope.enum_type.add(name=kind.__name__).value
        for member in kind:
            values.add(name=member.name, number=member.value)
        field.type, field.type_name = field.TYPE_ENUM, f"{scope.name}.{kind.__name__}"
    elif isinstance(kind, type) and issubclass(kind, Block | Message) and kind.DESCRIPTOR.file.pool is _POOL:
        field.type, field.type_name = field.TYPE_MESSAGE, f".{kind.DESCRIPTOR.full_name}"
        if kind.DESCRIPTOR.file.name not in file.dependency:
            file.dependency.append(kind.DESCRIPTOR.file.name)
    else:
        raise DefinitionError(f"{kind!r} is not bool, int, float, str, an IntEnum, a message, a Block or a list of one")
    return field


def _default(value: Any, kind: type) -> str:
    """A default as a schema spells it."""
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise DefinitionError(f"the default {value!r} is not of type {kind.__name__}")
    if isinstance(value, IntEnum):
        return value.name
    return value if isinstance(value, str) else str(value).lower()


def _extend(name: str, message: Descriptor) -> FieldDescriptor:
    """The extension of LayerParameter that holds this message under this name."""
    for revision in range(_REVISIONS):
        package = f"revision{revision}" if revision else ""
        try:
            taken: FieldDescriptor = _POOL.FindExtensionByName(f"{package}.{name}".lstrip("."))
        except KeyError:
            file = FileDescriptorProto(name=f"{name}.{revision}", package=package or None)
            file.dependency.extend([caffe_pb2.DESCRIPTOR.name, message.file.name])
            field = file.extension.add(name=name, extendee=".caffe.LayerParameter", type_name=f".{message.full_name}")
            field.number = _number(name) // _REVISIONS * _REVISIONS + revision
            field.label, field.type = field.LABEL_OPTIONAL, field.TYPE_MESSAGE
            taken = _POOL.AddSerializedFile(file.SerializeToString()).extensions_by_name[name]
        if taken.message_type is message:
            return taken
    raise DefinitionError(f"{name} has been declared in {_REVISIONS} different ways. Restart Python.")


def _number(name: str) -> int:
    return _FIRST_NUMBER + zlib.crc32(name.encode()) % _FIRST_NUMBER
