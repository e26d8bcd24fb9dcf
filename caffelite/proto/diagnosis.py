"""Says what a file is when it is not what was asked for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from google.protobuf.message import DecodeError, Message

from caffelite.errors import FormatError
from caffelite.files import check_download
from caffelite.proto import wire
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter, SolverState

_HEAD = 4096  # bytes enough to tell text from binary

_SIGNATURES = {
    rb"\s*\Z": "is empty.",
    rb"\x89HDF\r\n": "is an HDF5 file, not a protobuf file.",
    rb"\x93NUMPY": "is a NumPy .npy file, not a protobuf file.",
    rb"PK\x03\x04|\x1f\x8b\x08": "is a zip or gzip archive. Unpack it first.",
    rb"\xff\xfe|\xfe\xff": "is UTF-16 text. Caffe's text files are UTF-8.",
}

# What a binary file of each type is called, and where it belongs.
_KINDS: dict[type[Message], tuple[str, str]] = {
    NetParameter: ("a caffemodel", "It holds weights: pass it to -weights or Net.copy_from."),
    SolverState: ("a solverstate", "It resumes training: pass it to -snapshot or Solver.restore."),
    BlobProto: ("a binaryproto blob", "It holds a single array, such as a mean_file."),
}


def check_text(content: bytes, origin: str) -> None:
    """Raise if this is not a text file, or is one that stands in for the real file."""
    _check_signature(content, origin)
    if not _is_text(re.sub(rb"#.*", b"", content[:_HEAD])):  # comments may hold any bytes
        name, advice = _KINDS[kind] if (kind := _kind(content)) else ("a binary file", "")
        raise FormatError(f"{origin} is {name}, not a prototxt. {advice}".strip())


@contextmanager
def decoding(content: bytes | memoryview, message_type: type[Message], origin: str, size: int = 0) -> Iterator[None]:
    """Check that `content` is a binary message of this type, and explain a failure to decode it inside the block.

    The check comes first because protobuf skips unknown fields: a file of another kind may decode without complaint.
    If the `size` of the message is given, its first fields will do as the content.
    """
    _check_signature(content, origin)
    wanted = _KINDS[message_type][0] if message_type in _KINDS else f"a binary {message_type.__name__}"
    kind = None if _is_text(content) else _kind(content)
    if kind and kind is not message_type and message_type in _KINDS:
        raise mistaken(origin, kind, message_type)
    try:
        yield
    except DecodeError as error:
        if _is_text(content):  # not checked sooner, because packed floats can pass for text
            raise FormatError(f"{origin} is a text file, such as a prototxt, not {wanted}.") from error
        size = size or len(content)
        raise FormatError(f"{origin} is truncated or corrupt ({size} bytes), or is not {wanted}.") from error


def mistaken(origin: str, kind: type[Message], wanted: type[Message]) -> FormatError:
    """The error for one of Caffe's binary files in the place of another."""
    name, advice = _KINDS[kind]
    return FormatError(f"{origin} is {name}, not {_KINDS[wanted][0]}. {advice}")


def _check_signature(content: bytes | memoryview, origin: str) -> None:
    check_download(content, origin)
    for signature, verdict in _SIGNATURES.items():
        if re.match(signature, content):
            raise FormatError(f"{origin} {verdict}")


def _is_text(content: bytes | memoryview) -> bool:
    return not re.search(rb"[\x00-\x08\x0e-\x19]", content[:_HEAD])


def _kind(content: bytes | memoryview) -> type[Message] | None:
    """Tell Caffe's binary files apart by their first few fields."""
    seen = set()
    with suppress(DecodeError):
        for field in islice(wire.fields(memoryview(content)), 64):
            seen.add((field.number, field.kind))

    def has(*numbers: int) -> bool:
        return any((number, wire.SIZED) in seen for number in numbers)

    if (SolverState.ITER_FIELD_NUMBER, wire.VARINT) in seen and has(
        SolverState.LEARNED_NET_FIELD_NUMBER, SolverState.HISTORY_FIELD_NUMBER
    ):
        return SolverState
    if has(NetParameter.LAYER_FIELD_NUMBER, NetParameter.LAYERS_FIELD_NUMBER):
        return NetParameter
    return BlobProto if has(BlobProto.DATA_FIELD_NUMBER) else None
