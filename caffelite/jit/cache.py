"""Compiled code on disk. A cache that is missing, read-only or damaged costs only time."""

import os
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path

_SEAL_SIZE = len(source_hash(b""))


def directory() -> Path:
    """`CAFFELITE_CACHE`, or else a folder in the user's cache."""
    if chosen := os.environ.get("CAFFELITE_CACHE"):
        return Path(chosen)
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache", "caffelite"
    )


def load(key: str) -> bytes | None:
    with suppress(OSError, RuntimeError), (directory() / key).open("rb") as file:
        seal, content = file.read(_SEAL_SIZE), file.read()
        if _is_private(os.fstat(file.fileno())) and seal == _seal(key, content):
            return content
    return None


def store(key: str, content: bytes) -> None:
    import tempfile

    with suppress(OSError, RuntimeError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory()) as drafts:
            (draft := Path(drafts, key)).touch(0o600)
            draft.write_bytes(_seal(key, content) + content)
            draft.replace(directory() / key)


def _seal(key: str, content: bytes) -> bytes:
    """Python's hash for its own cached code will do. `hashlib` would load OpenSSL, which takes 3 ms and 3 MB."""
    return source_hash(key.encode() + content)


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written the file, which is about to be executed."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
