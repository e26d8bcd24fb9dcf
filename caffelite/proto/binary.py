"""Messages in binary files: means, solverstates, caffemodels."""

import os
from typing import TypeVar

from google.protobuf.message import EncodeError, Message

from caffelite.errors import FileError
from caffelite.files import StrPath, describe, read_bytes, write_bytes
from caffelite.proto.diagnosis import decoding

M = TypeVar("M", bound=Message)


def read_binary(path: StrPath, message_type: type[M]) -> M:
    content = read_bytes(path)
    with decoding(content, message_type, os.fspath(path)):
        return message_type.FromString(content)


def write_binary(path: StrPath, message: Message) -> None:
    try:
        content = message.SerializeToString()
    except EncodeError as error:
        cause = "a protobuf file holds at most 2 GiB" if message.IsInitialized() else error
        raise FileError(f"Could not write {describe(path)}: {cause}") from error
    write_bytes(path, content)
