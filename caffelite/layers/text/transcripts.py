"""Batches of label sequences. Each is a row of whole numbers, filled up with `PADDING`."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array, Shape
from caffelite.errors import DataError, DefinitionError, ShapeError

Transcripts = NDArray[np.int64]

PADDING = -1


def score_sizes(shape: Shape, axes: str = "steps, items") -> tuple[int, int, int]:
    """The three sizes of a bottom of scores, which may have further axes of length 1."""
    if len(shape) < 3 or prod(shape[3:]) != 1 or not shape[2]:
        raise ShapeError(f"the scores must have three axes: {axes} and at least one class")
    return shape[0], shape[1], shape[2]


def blank_class(setting: int, classes: int) -> int:
    if setting >= classes:
        raise DefinitionError(f"the blank is {setting}, but the {classes} classes are 0..{classes - 1}")
    return classes - 1 if setting < 0 else setting


def check_rows(labels: Shape, items: int) -> None:
    if labels[:1] != (items,):
        raise ShapeError(f"the labels must have a row for each of the {items} items")


def from_labels(labels: Array, classes: int, blank: int) -> Transcripts:
    """Each item's labels, without the blanks and the -1s that pad them."""
    rows = labels.reshape(len(labels), prod(labels.shape[1:]))
    wrong = ~((rows >= 0) & (rows < classes) | (rows == PADDING))
    if wrong.any():
        raise DataError(f"label {rows[wrong][0]:g} is outside the range 0..{classes - 1} of its {classes} classes")
    whole = rows.astype(np.int64)
    return _closed_up(whole, (whole != blank) & (whole != PADDING))


def from_paths(paths: Transcripts, blank: int, *, merge_repeats: bool = True) -> Transcripts:
    """What each row of classes spells, once its repeats are merged and its blanks dropped."""
    kept = paths != blank
    if merge_repeats:
        kept[:, 1:] &= paths[:, 1:] != paths[:, :-1]
    return _closed_up(paths, kept)


def lengths(transcripts: Transcripts) -> NDArray[np.int64]:
    return np.asarray((transcripts != PADDING).sum(axis=1), np.int64)


def are_equal(a: Transcripts, b: Transcripts) -> NDArray[np.bool_]:
    """For each row of `a`, whether the same row of `b` has the same labels."""
    width = min(a.shape[1], b.shape[1])
    return np.asarray((lengths(a) == lengths(b)) & (a[:, :width] == b[:, :width]).all(axis=1))


def edit_distances(a: Transcripts, b: Transcripts) -> NDArray[np.int64]:
    """Levenshtein's distance between each row of `a` and the same row of `b`."""
    a_lengths, b_lengths = lengths(a), lengths(b)
    b = b[:, : b_lengths.max(initial=0)]
    prefixes = np.arange(b.shape[1] + 1)
    distances = np.tile(prefixes, (len(b), 1))  # from what has been read of a to each prefix of b
    for place in range(a_lengths.max(initial=0)):
        step = distances + 1
        step[:, 1:] = np.minimum(step[:, 1:], distances[:, :-1] + (a[:, place, None] != b))
        with_insertions = np.minimum.accumulate(step - prefixes, axis=1) + prefixes
        distances = np.where(place < a_lengths[:, None], with_insertions, distances)
    return np.asarray(distances[np.arange(len(b)), b_lengths])


def _closed_up(rows: Transcripts, kept: NDArray[np.bool_]) -> Transcripts:
    result = np.full(rows.shape, PADDING, np.int64)
    result[np.arange(rows.shape[1]) < kept.sum(axis=1, keepdims=True)] = rows[kept]
    return result
