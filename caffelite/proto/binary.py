"""Messages in binary files: means, solverstates, caffemodels."""

import os
from typing import TypeVar

from google.protobuf.message import EncodeError, Message

from caffelite.errors import FileError
from caffelite.files import StrPath, describe, read_bytes, write_bytes
from caffelite.proto import hdf5
from caffelite.proto.caffe_pb2 import SolverState
from caffelite.proto.diagnosis import decoding
from caffelite.proto.strings import decode_strings, with_encoded_strings

M = TypeVar("M", bound=Message)


def read_binary(path: StrPath, message_type: type[M]) -> M:
    return _decode(read_bytes(path), message_type, os.fsdecode(path))


def read_state(path: StrPath) -> SolverState:
    """A solverstate, binary or HDF5."""
    content, origin = read_bytes(path), os.fsdecode(path)
    if content.startswith(hdf5.SIGNATURE):
        return hdf5.read_state(content, origin)
    return _decode(content, SolverState, origin)


def write_binary(path: StrPath, message: Message) -> None:
    try:
        content = with_encoded_strings(message).SerializeToString()
    except EncodeError as error:
        cause = "a protobuf file holds at most 2 GiB" if message.IsInitialized() else error
        raise FileError(f"Could not write {describe(path)}: {cause}") from error
    write_bytes(path, content)


def _decode(content: bytes, message_type: type[M], origin: str) -> M:
    with decoding(content, message_type, origin):
        return decode_strings(message_type.FromString(content))
