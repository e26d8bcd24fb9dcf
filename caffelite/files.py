"""Reading with clear errors, and writing that never leaves half a file."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from caffelite.errors import FileError, FormatError

StrPath = str | os.PathLike[str]

_STAND_INS = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)\b": (
        "is an HTML page, which a failed download leaves behind. Download the raw file again."
    ),
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` in its repository to get the real file.",
}


def describe(path: StrPath) -> str:
    """A path for a message. Caffe resolves relative paths against the working directory, which surprises people."""
    return os.fspath(path) if Path(path).is_absolute() else f"{os.fspath(path)} (relative to {Path.cwd()})"


def read_bytes(path: StrPath) -> bytes:
    with reading(path) as file:
        return file.read()


@contextmanager
def reading(path: StrPath) -> Iterator[BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            check_download(file.peek(), os.fspath(path))
            yield file
    except OSError as error:
        raise FileError(f"Could not open file {describe(path)}: {error.strerror}") from error
    except FormatError:
        raise
    except ValueError as error:  # a name with a NUL in it, or one that the locale cannot spell
        raise FileError(f"Could not open file {os.fspath(path)!r}: {error}") from error


def check_download(content: bytes | memoryview, origin: str) -> None:
    """Raise if this is the start of something that stands in for the real file."""
    for signature, verdict in _STAND_INS.items():
        if re.match(signature, content):
            raise FormatError(f"{origin} {verdict}")


def check_file(path: StrPath) -> None:
    """Raise what `reading` would, for a file that a library opens by itself."""
    with reading(path):
        pass


def draft_beside(target: Path) -> Path:
    """A hidden name in the same folder, from which a rename is atomic."""
    return target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Give a path beside `path` to write to. It takes the place of `path` only if the block succeeds."""
    target = Path(path).resolve()
    draft = draft_beside(target)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise FileError(f"Could not write {describe(path)}: {error.strerror or error}") from error
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def new_folder(path: StrPath) -> Iterator[Path]:
    """Give a folder to fill, which appears as `path` only if the block succeeds. Only an empty folder is replaced."""
    target = Path(path).resolve()
    draft = draft_beside(target)
    try:
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise FileError(f"Could not make a new folder: {describe(path)} already exists")
        draft.mkdir(parents=True)
        yield draft
        draft.rename(target)
    except OSError as error:
        raise FileError(f"Could not write {describe(path)}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_bytes(path: StrPath, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
