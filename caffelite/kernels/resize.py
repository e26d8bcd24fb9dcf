"""OpenCV's bilinear resize of bytes, to the bit: weights in 2048ths, along the rows first and then across them."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Bits, Int, Lanes, Var, View, Words, loop, vectors, when
from caffelite.jit.direct import call_alone
from caffelite.jit.octets import Octets
from caffelite.jit.words import pointer_to

_ONE = 2048
_WORD = 4  # the bytes that a lane gathers


def bilinear(x: NDArray[np.uint8], height: int, width: int, zoom: float | None = None) -> NDArray[np.uint8]:
    """Resize (planes, height, width, channels), on the calling thread. `zoom` is as in `between`."""
    planes, old_height, old_width, channels = x.shape
    rows = np.ascontiguousarray(x).reshape(planes, old_height, -1)
    if rows.shape[2] < _WORD:
        rows = np.pad(rows, [(0, 0), (0, 0), (0, _WORD)])
    y = np.empty((planes, height, width, channels), np.uint8)
    down, along = _row_taps(old_height, height, zoom), _column_taps(old_width, width, zoom, channels)
    sums = np.empty((2, width * channels), np.int32)
    addresses = (array.ctypes.data for array in (rows, y, down, along, sums))
    call_alone(_bilinear, (channels < _WORD,), *addresses, *rows.shape, height, width * channels)
    return y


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


def _taps(old: int, new: int, zoom: float | None, *, flat_edges: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    positions, weights = between(old, new, zoom, flat_edges=flat_edges)
    return positions, np.rint(weights * _ONE).astype(np.int64)


@lru_cache(256)
def _row_taps(old: int, new: int, zoom: float | None) -> NDArray[np.int64]:
    """(new, tap, [row, weight])"""
    return np.array(_taps(old, new, zoom, flat_edges=False)).T.copy()


@lru_cache(256)
def _column_taps(old: int, new: int, zoom: float | None, channels: int) -> NDArray[np.int32]:
    """(tap, [the offset of a word within the row, the bit of that word where the byte starts, weight], byte)"""
    columns, weights = _taps(old, new, zoom, flat_edges=True)
    offsets = (columns[..., np.newaxis] * channels + np.arange(channels)).reshape(2, -1)
    words = np.minimum(offsets[[0, 0]] if channels < _WORD else offsets, max(old * channels - _WORD, 0))
    return np.stack([words, 8 * (offsets - words), weights.repeat(channels, axis=1)], axis=1).astype(np.int32, "C")


def _bilinear(
    one_word: bool, x: Int, y: Int, down: Int, along: Int, sums: Int,
    planes: Int, old_height: Int, old_length: Int, height: Int, length: Int,
) -> None:  # fmt: skip
    columns = View(pointer_to(along), (2, 3, length), (3 * length, length, 1))
    kept = View(pointer_to(sums), (2, length), (length, 1))  # an even and an odd row, already resized

    def blend_along(row: Octets, lanes: Lanes) -> Bits:
        terms = []
        for tap in range(2):
            offset, shift, weight = (columns[tap, part].load(lanes).bits() for part in range(3))
            if tap == 0 or not one_word:
                word = row.gather(offset, lanes)
            terms.append(((word >> shift) & 255) * weight)
        return (terms[0] + terms[1]) >> 4

    for plane in loop(planes):
        done = Var(Int.of(-1))
        for i in loop(height):
            taps = Words(pointer_to(down)).at(4 * i)
            for tap in loop(2):
                with when((row := taps[2 * tap]) > done.value):
                    done.value = row
                    source = Octets(pointer_to(x)).at((plane * old_height + row) * old_length)
                    for lanes in vectors(0, length):
                        kept[row % 2].store(lanes, blend_along(source, lanes).reinterpret())
            pairs = [(kept[taps[2 * tap] % 2], Bits.of(taps[2 * tap + 1])) for tap in range(2)]
            result = Octets(pointer_to(y)).at((plane * height + i) * length)
            for lanes in vectors(0, length):
                upper, lower = ((line.load(lanes).bits() * weight) >> 16 for line, weight in pairs)
                result.store(lanes, (upper + lower + 2) >> 2)
