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
    """A sentence that suggests the known word of which this is a slip, to append to a message; empty if none is."""
    slips = [(count, name) for name in known if (count := _slips(_letters(word), _letters(name))) is not None]
    return f" Did you mean '{min(slips, key=lambda slip: slip[0])[1]}'?" if slips else ""


def _letters(word: str) -> str:
    return word.lower().replace("_", "").replace(" ", "")


def _slips(typed: str, meant: str) -> int | None:
    """How many slips of the hand turn one word into the other, or None if it is more likely another word."""
    if typed == meant:
        return 0
    if len(typed) < 6 and typed[:1] != meant[:1]:  # Flip is not Clip
        return None
    if meant in typed and len(typed) > len(meant) + 1:  # nor is NdConvolution a Convolution
        return None
    allowed = 1 if len(typed) < 9 else 2
    is_cut_short = meant.startswith(typed) and len(typed) >= max(4, len(meant) / 2)
    return next((n for n in range(1, allowed + 1) if _within(typed, meant, n)), 3 if is_cut_short else None)


def _within(a: str, b: str, edits: int) -> bool:
    """Whether this many letters added, dropped, replaced or swapped with a neighbour are enough to turn a into b."""
    if a == b or not edits or abs(len(a) - len(b)) > edits:
        return a == b
    shared = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[shared:], b[shared:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within(*rest, edits - 1) for rest in rests)
