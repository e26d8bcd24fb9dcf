"""Cutting arrays of any length into a net's batches, and joining the results again."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Array, Blob
from caffelite.errors import ShapeError


class Batches:
    """The arrays by name, a batch at a time. The first of their blobs gives the size, and zeros fill the last batch."""

    def __init__(self, arrays: Mapping[str, ArrayLike], blobs: Mapping[str, Blob]) -> None:
        self._arrays = {name: np.atleast_1d(values) for name, values in arrays.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        self._length = max(lengths.values(), default=0)
        if not self._length or min(lengths.values()) != self._length:
            raise ShapeError(f"the arrays must all hold the same number of items, at least one, but hold {lengths}")
        name = next(name for name in blobs if name in arrays)
        self._size = (*blobs[name].shape, 1)[0]
        if not self._size:
            raise ShapeError(f"'{name}' has shape {blobs[name].shape}, so a batch holds no item")

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for start in range(0, self._length, self._size):
            yield {name: self._padded(array[start : start + self._size]) for name, array in self._arrays.items()}

    def join(self, results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """A result with a row per item loses its padding. Any other, such as a loss, is kept whole for each batch."""
        arrays = joined(results)
        for name, rows in arrays.items():
            if all(len(np.atleast_1d(result[name])) == self._size for result in results):
                arrays[name] = rows[: self._length]
        return arrays

    def _padded(self, rows: Array) -> Array:
        missing = self._size - len(rows)
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)]) if missing else rows


def joined(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """For each name, the rows of all batches."""
    arrays = {}
    for name in results[0]:
        parts = [np.atleast_1d(result[name]) for result in results]
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ShapeError(f"the batches of '{name}' cannot be joined: their rows have shapes {sorted(shapes)}")
        arrays[name] = np.concatenate(parts)
    return arrays
