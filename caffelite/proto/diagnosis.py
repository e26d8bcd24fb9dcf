"""Says what a file is when it is not what was asked for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message

from caffelite.errors import FormatError
from caffelite.files import check_download
from caffelite.proto import wire
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter, SolverState

_HEAD = 4096  # bytes enough to tell text from binary


class Kind(NamedTuple):
    """What a file is called, and what to do with it."""

    name: str
    advice: str = ""


_OTHER_FRAMEWORK = "caffelite reads Caffe's and Darknet's models only."
_DARKNET = "Convert it with `caffelite import`, or read it with dnn.readNetFromDarknet."
_ONNX = Kind("an ONNX model", "caffelite writes ONNX, and does not read it.")
_ONNX_IR_VERSION, _ONNX_GRAPH = 1, 7  # field numbers

_FOREIGN_BINARIES = {
    rb"PK\x03\x04.{26,200}?(data|constants)\.pkl|\x80\x02\x8a\nl\xfc\x9c": Kind("a PyTorch file", _OTHER_FRAMEWORK),
    rb"PK\x03\x04.{26}[\w/.-]+\.npy": Kind("a NumPy .npz archive", "Read it with numpy.load."),
    rb"\x80[\x02\x03][\](}c]|\x80[\x04\x05]\x95": Kind("a Python pickle"),
    rb".{4}\0{4}\{\"": Kind("a safetensors file", _OTHER_FRAMEWORK),
    rb"\x04\0\0\0\x01\0\0\0.\0\0\0V ": Kind("a Torch7 file", _OTHER_FRAMEWORK),
    rb".\0\0\0TFL3": Kind("a TensorFlow Lite model", _OTHER_FRAMEWORK),
    rb"\n.{1,4}\n.{2,200}?\x12(\x0bPlaceholder|\x05Const|\x04NoOp)": Kind("a TensorFlow graph", _OTHER_FRAMEWORK),
    rb"\x08\x01\x12[\x80-\xff]{1,4}.\n": Kind("a TensorFlow SavedModel", _OTHER_FRAMEWORK),
    rb"\0{4}[\x01\x02]\0{3}.\0{3}": Kind("a Darknet weights file", _DARKNET),
    rb".{16}\xde\xc0\xef\xbe": Kind("an LMDB database", "Its folder is the source of a Data layer."),
    rb"MATLAB \d": Kind("a MATLAB file"),
    rb"\xff\xd8\xff|\x89PNG": Kind("an image"),
}
_COMMENTS = r"(?:\s|[#;].*)*+"
_FOREIGN_TEXTS = {
    rf"{_COMMENTS}\[(net|network|convolutional)\]": Kind("a Darknet cfg", _DARKNET),
    rf"{_COMMENTS}node\s*\{{": Kind("a TensorFlow text graph", _OTHER_FRAMEWORK),
    r"7767517\s": Kind("an ncnn param file", _OTHER_FRAMEWORK),
    r"""\s*(\[\s*)?\{\s*"[^"\n]*"\s*:""": Kind("JSON"),
    rf"{_COMMENTS}(import \w|from [\w.]+ import )": Kind("a Python script", "If it writes a net, run it first."),
    r"([^\s:{#][^\n:{]*\n){3}|[\w ,./'-]+\n\Z": Kind("a plain list, such as one of images or of labels"),
}
_PLACEHOLDER = r"\$\{?\w+[}$]?|\{\{.*?\}\}|\{%.*?%\}|\{\w+\}|<\w+>|@\w+@|%\(\w+\)\w|%\w+%?"

_SIGNATURES = {
    rb"\s*\Z": "is empty.",
    rb"\x89HDF\r\n": "is an HDF5 file, not a protobuf file.",
    rb"\x93NUMPY": "is a NumPy .npy file, not a protobuf file.",
    rb"PK\x03\x04|\x1f\x8b\x08": "is a zip or gzip archive. Unpack it first.",
    rb"BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\0 ]": "is an archive. Unpack it first.",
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
    is_binary = not is_text(re.sub(rb"#.*", b"", content[:_HEAD]))  # comments may hold any bytes
    if is_binary:
        _check_foreign(content, origin, "a prototxt")
    _check_signature(content, origin)
    if is_binary:
        name, advice = _KINDS[kind] if (kind := kind_of(content)) else ("a binary file", "")
        raise FormatError(f"{origin} is {name}, not a prototxt. {advice}".strip())


@contextmanager
def decoding(content: bytes | memoryview, message_type: type[Message], origin: str, size: int = 0) -> Iterator[None]:
    """Check that `content` is a binary message of this type, and explain a failure to decode it inside the block.

    The check comes first because protobuf skips unknown fields: a file of another kind may decode without complaint.
    If the `size` of the message is given, its first fields will do as the content.
    """
    wanted = _KINDS[message_type][0] if message_type in _KINDS else f"a binary {message_type.__name__}"
    if (NetParameter.LAYER_FIELD_NUMBER, wire.SIZED) not in _first_fields(content):  # which only a caffemodel has
        _check_foreign(content, origin, wanted)
    _check_signature(content, origin)
    kind = None if is_text(content) else kind_of(content)
    if kind and kind is not message_type and message_type in _KINDS:
        raise mistaken(origin, kind, message_type)
    try:
        yield
    except DecodeError as error:
        if is_text(content):  # not checked sooner, because packed floats can pass for text
            name, advice = foreign_text(str(content[:_HEAD], "latin-1")) or Kind("a text file, such as a prototxt")
            raise FormatError(f"{origin} is {name}, not {wanted}. {advice}".strip()) from error
        size = size or len(content)
        raise FormatError(f"{origin} is truncated or corrupt ({size} bytes), or is not {wanted}.") from error


def mistaken(origin: str, kind: type[Message], wanted: type[Message]) -> FormatError:
    """The error for one of Caffe's binary files in the place of another."""
    name, advice = _KINDS[kind]
    return FormatError(f"{origin} is {name}, not {_KINDS[wanted][0]}. {advice}")


def foreign_text(text: str) -> Kind | None:
    """What a text is, if it is recognisably something other than a prototxt."""
    return next((kind for start, kind in _FOREIGN_TEXTS.items() if re.match(start, text)), None)


def placeholder_in(line: str) -> str:
    """Say that a line of a prototxt has a template's placeholder. It is empty if it has none outside quotes."""
    found = re.search(_PLACEHOLDER, re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line))
    return f"{found[0]} is a placeholder: this is a template, for a script to fill in." if found else ""


def _foreign_binary(content: bytes | memoryview) -> Kind | None:
    for signature, kind in _FOREIGN_BINARIES.items():
        if re.match(signature, content, re.DOTALL):
            return kind
    fields = _first_fields(content) if content[:1] == b"\x08" else set()
    is_blob = (BlobProto.DATA_FIELD_NUMBER, wire.SIZED) in fields or (
        BlobProto.CHANNELS_FIELD_NUMBER,
        wire.VARINT,
    ) in fields
    return _ONNX if {(_ONNX_IR_VERSION, wire.VARINT), (_ONNX_GRAPH, wire.SIZED)} <= fields and not is_blob else None


def _check_foreign(content: bytes | memoryview, origin: str, wanted: str) -> None:
    """Compiling the patterns takes milliseconds, so callers skip this for a file that is plainly Caffe's."""
    if kind := _foreign_binary(content):
        raise FormatError(f"{origin} is {kind.name}, not {wanted}. {kind.advice}".strip())


def _check_signature(content: bytes | memoryview, origin: str) -> None:
    check_download(content, origin)
    for signature, verdict in _SIGNATURES.items():
        if re.match(signature, content):
            raise FormatError(f"{origin} {verdict}")


def is_text(content: bytes | memoryview) -> bool:
    return not re.search(rb"[\x00-\x08\x0e-\x19]", content[:_HEAD])


def _first_fields(content: bytes | memoryview) -> set[tuple[int, int]]:
    """The number and the wire type of each of a message's first few fields."""
    seen = set()
    with suppress(DecodeError):
        for field in islice(wire.fields(memoryview(content)), 64):
            seen.add((field.number, field.kind))
    return seen


def kind_of(content: bytes | memoryview) -> type[Message] | None:
    """Tell Caffe's binary files apart by their first few fields."""
    seen = _first_fields(content)

    def has(*numbers: int) -> bool:
        return any((number, wire.SIZED) in seen for number in numbers)

    if (SolverState.ITER_FIELD_NUMBER, wire.VARINT) in seen and has(
        SolverState.LEARNED_NET_FIELD_NUMBER, SolverState.HISTORY_FIELD_NUMBER
    ):
        return SolverState
    if has(NetParameter.LAYER_FIELD_NUMBER, NetParameter.LAYERS_FIELD_NUMBER):
        return NetParameter
    return BlobProto if has(BlobProto.DATA_FIELD_NUMBER) else None
