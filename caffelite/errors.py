"""What caffelite raises where Caffe would abort, and how it warns."""

import warnings
from collections.abc import Iterable


class CaffeError(RuntimeError):
    """The base of every error that bad input causes. It is a RuntimeError, as pycaffe's few exceptions are."""


class FileError(CaffeError):
    """A file or database is missing, or cannot be read or written."""


class FormatError(CaffeError, ValueError):
    """A file's content is not what it should be: broken, truncated, or of another kind."""


class DefinitionError(CaffeError, ValueError):
    """A net, layer or solver is defined in a way that cannot work."""


class ShapeError(CaffeError, ValueError):
    """Shapes do not fit each other."""


class WeightsError(CaffeError):
    """Stored weights do not fit the net."""


class DataError(CaffeError):
    """A record, label or index is unusable."""


class DivergenceError(CaffeError):
    """Training reached a loss that is not finite."""


class OutOfMemoryError(CaffeError, MemoryError):
    """There is no room for a blob or for a pass."""


class CaffeWarning(UserWarning):
    """Something that is legal but probably not meant."""


def warn(message: str) -> None:
    warnings.warn(message, CaffeWarning, stacklevel=2)


class blaming:
    """Put `place` (a file, a line, a layer) before the message of any CaffeError, or lack of memory, inside."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CaffeError):
            if self._place:
                error.args = (f"{self._place}: {error}",)
        elif isinstance(error, MemoryError):
            raise CaffeError(": ".join(filter(None, [self._place, "out of memory", str(error)]))) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, to append to a message; empty when none is near."""
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
