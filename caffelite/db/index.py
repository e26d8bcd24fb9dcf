"""Records by their number, which neither database can give."""

import mmap
import tempfile
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from caffelite.errors import FileError

_KEYS_AT_ONCE = 4096


class KeyIndex:
    """Keys end to end in one nameless scratch file, and their bounds in another, so that they take no heap."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        keys = iter(keys)
        try:
            with tempfile.TemporaryFile() as text, tempfile.TemporaryFile() as bounds:
                bounds.write(np.int64(text.write(b"\0")).tobytes())  # an empty file cannot be mapped
                while some := list(islice(keys, _KEYS_AT_ONCE)):
                    bounds.write((np.cumsum(list(map(len, some)), dtype=np.int64) + text.tell()).tobytes())
                    text.write(b"".join(some))
                text.flush()
                bounds.flush()
                self._text = mmap.mmap(text.fileno(), 0, access=mmap.ACCESS_READ)
                self._bounds = np.frombuffer(mmap.mmap(bounds.fileno(), 0, access=mmap.ACCESS_READ), np.int64)
        except OSError as error:
            raise FileError(f"Could not write an index of keys in {tempfile.gettempdir()}: {error}") from error

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def take(self, numbers: ArrayLike) -> list[bytes]:
        starts, stops = self._bounds[:-1].take(numbers), self._bounds[1:].take(numbers)  # type: ignore[arg-type]
        return [self._text[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
