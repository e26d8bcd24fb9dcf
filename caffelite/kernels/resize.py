"""OpenCV's bilinear resize of bytes, to the bit: weights in 2048ths, along the rows first and then across them."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from caffelite.ir.sizes import ceil_div
from caffelite.jit import Bits, Index, Int, Lanes, Pointer, Task, Var, View, Words, least, loop, team, vectors, when
from caffelite.jit.byte_view import ByteView
from caffelite.jit.direct import call_alone, call_together
from caffelite.jit.words import pointer_to

ONE = 2048
"""A weight of one, in the fixed point of OpenCV."""
WORD = 4
"""The bytes that a lane gathers."""
_BAND = 4096  # the fewest pixels that are worth a task


def bilinear(x: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize (planes, height, width, channels), on the calling thread."""
    planes, old_height, old_width, channels = x.shape
    rows = _rows(x)
    y = np.empty((planes, height, width, channels), np.uint8)
    down, along = _row_taps(old_height, height), _column_taps(old_width, width, channels)
    sums = np.empty((2, width * channels), np.int32)
    addresses = (array.ctypes.data for array in (rows, y, down, along, sums))
    call_alone(_bilinear, (channels < WORD,), *addresses, *rows.shape, height, width * channels)
    return y


def to_planes(
    x: NDArray[np.uint8], order: tuple[int, ...], terms: NDArray[np.float32], y: NDArray[np.float32],
    size: tuple[int, int], corner: tuple[int, int], zoom: float | None,
) -> None:  # fmt: skip
    """y[c] = (channel order[c] of x, resized - terms[0, c]) * terms[1, c], in one sweep on all cores.

    x is (height, width, at most WORD channels). y is contiguous, and is the window at `corner` of the whole `size`.
    """
    (old_height, old_width, channels), (_, height, width), rows = x.shape, y.shape, _rows(x)
    down = _row_taps(old_height, size[0], zoom)[corner[0] :]
    along = _pixel_taps(old_width, size[1], zoom, channels, corner[1], width)
    tasks = min(ceil_div(height * width, _BAND), 2 * team().size)
    sums = np.empty((tasks, 2, channels, width), np.int32)
    addresses = (array.ctypes.data for array in (rows, y, down, along, sums, terms))
    call_together(_to_planes, (order,), tasks, *addresses, rows.shape[1], height, width, ceil_div(height, tasks))


def between(
    old: int, new: int, zoom: float | None, *, flat_edges: bool
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The two positions that each new one lies between, and their weights: both (2, new).

    `zoom` is the factor from which the new size was rounded. By default it is the ratio of the sizes.
    """
    position = ((np.arange(new) + 0.5) * (1 / (zoom or new / old)) - 0.5).astype(np.float32)
    if flat_edges:
        position = position.clip(0, old - 1)
    first = np.floor(position)
    return np.array([first, first + 1], np.int64).clip(0, old - 1), np.array([1 - (position - first), position - first])


def _rows(x: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The last two axes as one, which is at least a word long."""
    rows = np.ascontiguousarray(x).reshape(*x.shape[:-2], -1)
    return rows if rows.shape[-1] >= WORD else np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, WORD)])


def _taps(old: int, new: int, zoom: float | None, *, flat_edges: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    if old == new and zoom is None:
        return np.arange(new)[np.newaxis].repeat(2, 0), np.array([[ONE], [0]]).repeat(new, 1)
    positions, weights = between(old, new, zoom, flat_edges=flat_edges)
    return positions, np.rint(weights * ONE).astype(np.int64)


@lru_cache(256)
def _row_taps(old: int, new: int, zoom: float | None = None) -> NDArray[np.int64]:
    """(new, tap, [row, weight])"""
    return np.array(_taps(old, new, zoom, flat_edges=False)).T.copy()


@lru_cache(256)
def _column_taps(old: int, new: int, channels: int) -> NDArray[np.int32]:
    """(tap, [the offset of a word within the row, the bit of that word where the byte starts, weight], byte)"""
    columns, weights = _taps(old, new, None, flat_edges=True)
    offsets = (columns[..., np.newaxis] * channels + np.arange(channels)).reshape(2, -1)
    starts = offsets[[0, 0]] if channels < WORD else offsets
    return _gathering(starts, offsets, weights.repeat(channels, 1), old * channels)


@lru_cache(256)
def _pixel_taps(old: int, new: int, zoom: float | None, channels: int, first: int, count: int) -> NDArray[np.int32]:
    """As `_column_taps`, for words that each hold a whole pixel."""
    columns, weights = (part[:, first : first + count] for part in _taps(old, new, zoom, flat_edges=True))
    return _gathering(columns * channels, columns * channels, weights, old * channels)


def _gathering(
    starts: NDArray[np.int64], offsets: NDArray[np.int64], weights: NDArray[np.int64], length: int
) -> NDArray[np.int32]:
    words = np.minimum(starts, max(length - WORD, 0))
    return np.stack([words, 8 * (offsets - words), weights], axis=1).astype(np.int32, "C")


def _bilinear(
    one_word: bool, x: Int, y: Int, down: Int, along: Int, sums: Int,
    planes: Int, old_height: Int, old_length: Int, height: Int, length: Int,
) -> None:  # fmt: skip
    for plane in loop(planes):
        source = x + plane * old_height * old_length
        for i, lanes, (value,) in _resized(one_word, (0,), source, down, along, sums, old_length, length, 0, height):
            ByteView(pointer_to(y)).at((plane * height + i) * length).store(lanes, value)


def _to_planes(task: Task, order: tuple[int, ...], words: Pointer) -> None:
    x, y, down, along, sums, terms, old_length, height, width, band = (Words(words)[n] for n in range(10))
    channels, first = len(order), task.number * band
    numbers = View(pointer_to(terms), (2, channels), (channels, 1))
    planes = View(pointer_to(y), (channels, height, width), (height * width, width, 1))
    sums += task.number * (2 * channels * WORD) * width
    rows = first, least(first + band, height)
    for i, lanes, values in _resized(False, order, x, down, along, sums, old_length, width, *rows):
        for c, value in enumerate(values):
            planes[c, i].store(lanes, (value.to_float() - numbers[0, c].splat()) * numbers[1, c].splat())


def _resized(
    one_word: bool, order: tuple[int, ...], x: Int, down: Int, along: Int, sums: Int,
    old_length: Int, length: Int, first: Index, stop: Index,
) -> Iterator[tuple[Index, Lanes, list[Bits]]]:  # fmt: skip
    """Loop over the vectors of these rows of the result. Each has a value for each of the words' bytes in `order`."""
    columns = View(pointer_to(along), (2, 3, length), (3 * length, length, 1))
    kept = View(pointer_to(sums), (len(order), 2, length), (2 * length, length, 1))  # an even and an odd row, resized

    def blend_along(row: ByteView, lanes: Lanes) -> list[Bits]:
        terms = []
        for tap in range(2):
            offset, shift, weight = (columns[tap, part].load(lanes).bits() for part in range(3))
            if tap == 0 or not one_word:
                word = row.gather(offset, lanes)
            terms.append([((word >> shift >> 8 * byte) & 255) * weight for byte in order])
        return [(left + right) >> 4 for left, right in zip(*terms, strict=True)]

    def blend_down(lines: View, taps: list[tuple[Int, Bits]], lanes: Lanes) -> Bits:
        upper, lower = ((lines[line].load(lanes).bits() * weight) >> 16 for line, weight in taps)
        return (upper + lower + 2) >> 2

    done = Var(Int.of(-1))
    for i in loop(first, stop):
        taps = Words(pointer_to(down)).at(4 * i)
        for tap in loop(2):
            with when((row := taps[2 * tap]) > done.value):
                done.value = row
                source = ByteView(pointer_to(x)).at(row * old_length)
                for lanes in vectors(0, length):
                    for c, value in enumerate(blend_along(source, lanes)):
                        kept[c, row % 2].store(lanes, value.reinterpret())
        pairs = [(taps[2 * tap] % 2, Bits.of(taps[2 * tap + 1])) for tap in range(2)]
        for lanes in vectors(0, length):
            yield i, lanes, [blend_down(kept[c], pairs, lanes) for c in range(len(order))]
