"""Reading with clear errors, and writing that never leaves half a file."""

import glob
import os
import platform
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from io import BufferedReader
from pathlib import Path

from caffelite.encoding import to_native
from caffelite.errors import CaffeError, FileError, FormatError

StrPath = str | os.PathLike[str]

_STAND_INS = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)\b": (
        "is an HTML page, which a failed download leaves behind. Download the raw file again."
    ),
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` in its repository to get the real file.",
}
_finished: ContextVar[list[ExitStack] | None] = ContextVar("finished drafts", default=None)


def as_path(path: StrPath | bytes) -> Path:
    """The file that this names, also if the name is bytes, or is from a prototxt in a legacy encoding."""
    return Path(to_native(path))


def describe(path: StrPath) -> str:
    """A path for a message. Caffe resolves relative paths against the working directory, which surprises people."""
    return os.fsdecode(path) if as_path(path).is_absolute() else f"{os.fsdecode(path)} (relative to {Path.cwd()})"


def read_bytes(path: StrPath, is_xml: bool = False) -> bytes:
    with reading(path, is_xml) as file:
        return file.read()


@contextmanager
def reading(path: StrPath, is_xml: bool = False) -> Iterator[BufferedReader]:
    """Markup is taken for what a failed download left, unless the file is meant to be XML."""
    try:
        with as_path(path).open("rb") as file:
            if not is_xml:
                check_download(file.peek(), os.fsdecode(path))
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


def write_bytes(path: StrPath, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def explaining_write(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Could not write {describe(path)}: {error.strerror or error}") from error


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Give a path beside `path` to write to. It takes the place of `path` only if the block succeeds."""
    target = as_path(path)
    with explaining_write(path):
        if target.exists() and not target.is_file():  # a pipe or a device must stay what it is
            yield target
            return
        with _drafting(path) as draft:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(target, draft)


@contextmanager
def new_folder(path: StrPath, kind: str = "folder") -> Iterator[Path]:
    """Give a folder to fill, which appears as `path` only if the block succeeds. Only an empty folder is replaced."""
    target = as_path(path)
    with _drafting(path) as draft:
        with explaining_write(path):
            if target.exists() and (target.is_file() or any(target.iterdir())):
                raise FileError(f"Could not make a new {kind}: {describe(path)} already exists")
            draft.mkdir(parents=True)
        yield draft


@contextmanager
def together() -> Iterator[None]:
    """The files and folders that this block writes take their names only once all are whole, the last one last."""
    finished: list[ExitStack] = []
    token = _finished.set(finished)
    with ExitStack() as drafts:
        try:
            yield
        finally:
            _finished.reset(token)
            for draft in reversed(finished):
                drafts.push(draft)


@contextmanager
def _drafting(path: StrPath) -> Iterator[Path]:
    with ExitStack() as draft:
        yield draft.enter_context(_draft(path))
        if (finished := _finished.get()) is not None:
            finished.append(draft.pop_all())


@contextmanager
def _draft(path: StrPath) -> Iterator[Path]:
    """A hidden name in the same folder, from which a rename is atomic. It tells which process on which host writes."""
    target = as_path(path).resolve()
    stem = f".{target.name[:50]}.{zlib.crc32(platform.node().encode()):08x}"
    for other in target.parent.glob(f"{glob.escape(stem)}-*-*.part"):
        if _has_ended(other.name.split("-")[-2]):
            _remove(other)
    draft = target.with_name(f"{stem}-{os.getpid()}-{os.urandom(4).hex()}.part")
    try:
        yield draft
        with explaining_write(path):
            draft.replace(target)
    except CaffeError as error:
        error.args = (str(error).replace(str(draft), os.fsdecode(path)),)
        raise
    finally:
        _remove(draft)


def _has_ended(process: str) -> bool:
    try:
        if os.name == "posix":  # on Windows, asking would end it
            os.kill(int(process), 0)
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
