"""Caffe's strings, which are bytes in any encoding, as Python text.

Python would stand a lone surrogate in for each byte that is not UTF-8, but a protobuf message cannot hold those. So
here the stand-ins are characters for private use. They become the same bytes again wherever a file is named or written.
"""

import os
import re

_BYTES = range(0x80, 0x100)
_SURROGATES, _STAND_INS = 0xDC00, 0x10FE00  # the code points to which a byte is added
_TO_STAND_INS = {_SURROGATES + byte: _STAND_INS + byte for byte in _BYTES}
_TO_SURROGATES = {_STAND_INS + byte: _SURROGATES + byte for byte in _BYTES}
_STAND_IN = re.compile("[\U0010fe80-\U0010feff]")


def to_text(string: str | bytes) -> str:
    """Text that a message can hold, from bytes or from text with Python's surrogates for them."""
    text = string if isinstance(string, str) else string.decode(errors="surrogateescape")
    return text if text.isascii() else text.translate(_TO_STAND_INS)


def to_bytes(text: str) -> bytes:
    """The inverse of `to_text`."""
    return text.translate(_TO_SURROGATES).encode(errors="surrogateescape")


def has_stand_ins(text: str) -> bool:
    return bool(_STAND_IN.search(text))


def to_native(string: str | bytes | os.PathLike[str]) -> str:
    """A path as Python's own functions take it, also if it comes as bytes or from a message."""
    text = os.fsdecode(string)
    return text.translate(_TO_SURROGATES) if has_stand_ins(text) else text
