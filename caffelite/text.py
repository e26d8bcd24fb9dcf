"""Text that users wrote: reading its lines, and showing it as nothing but text."""

import io

from caffelite.errors import FormatError
from caffelite.files import StrPath, describe, read_bytes


def read_lines(path: StrPath, errors: str = "strict") -> list[str]:
    """The lines of a UTF-8 file, without the blank space around them."""
    try:
        return [line.strip() for line in io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig", errors)]
    except UnicodeDecodeError as error:
        raise FormatError(f"{describe(path)} is not UTF-8 text ({error.reason}): save it as UTF-8") from None


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that no terminal or renderer acts on them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
