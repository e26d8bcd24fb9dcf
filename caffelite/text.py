"""Text that users wrote: reading its lines, and showing it as nothing but text."""

import io

from caffelite.errors import FormatError
from caffelite.files import StrPath, describe, read_bytes


def read_lines(path: StrPath, errors: str = "strict", strip: bool = True) -> list[str]:
    """The lines of a UTF-8 file, by default without the blank space around them."""
    return [line.strip() if strip else line for line in io.StringIO(read_utf8(path, errors))]


def read_utf8(path: StrPath, errors: str = "strict") -> str:
    """A file's text, without a BOM, and with one kind of line ending."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig", errors).read()
    except UnicodeDecodeError as error:
        raise FormatError(f"{describe(path)} is not UTF-8 text ({error.reason}): save it as UTF-8") from None


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that no terminal or renderer acts on them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def inert(cell: str) -> str:
    """A CSV cell that stays text: a spreadsheet would run one such as =1+1 as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell
