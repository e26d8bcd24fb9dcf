"""A window of an image, recoloured and resized in one sweep. The window may reach beyond the image, onto a plain fill.

A row of the image is read only if a tap needs it, and only within the window. It is recoloured into a line, and resized
along its length into a ring of the latest rows. Each row of the result is a blend of those.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.jit import Bits, Index, Int, Lanes, Var, Vec, View, Words, fma, least, loop, vectors, when
from caffelite.jit.byte_view import ByteView
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to
from caffelite.kernels.colours import ORDER, UNCHANGED, distorted, saturated
from caffelite.kernels.resize import ONE, WORD
from caffelite.kernels.taps import Interpolation, area, growing_area, linear, taps


class Window(NamedTuple):
    """A rectangle, in pixels from an image's corner."""

    top: int
    left: int
    height: int
    width: int


def resample(
    x: NDArray[np.uint8], window: Window, size: tuple[int, int], interpolation: Interpolation,
    fill: bytes = b"", colours: bytes = b"",
) -> NDArray[np.uint8]:  # fmt: skip
    """`cv2.resize` of a window of (channels, height, width), on the calling thread.

    `linear` and `nearest` give OpenCV's very pixels, and the others come within one of them. `fill` has a byte for each
    channel, if the window leaves the image. `colours` has the float32 settings of `kernels.colours`, for gray or BGR.
    """
    x = np.ascontiguousarray(x)
    channels, height, width = x.shape
    y = np.empty((channels, *size), np.uint8)
    if not (-window.height < window.top < height and -window.width < window.left < width):
        y.T[...] = list(fill)
        return y
    if interpolation is area and (size[0] > window.height or size[1] > window.width):
        interpolation = growing_area
    down, along = taps(interpolation, window.height, size[0]), taps(interpolation, window.width, size[1])
    slots = 1 << (down.count - 1).bit_length()
    ring_bytes = 4 * slots * channels * size[1]
    settings = np.frombuffer(colours + fill.ljust(channels), np.uint8)
    scratch = np.empty(ring_bytes + channels * (width + 2 * along.padded_count), np.uint8)
    ring = scratch.ctypes.data
    call_alone(
        _resample, (channels if colours else 0, interpolation in (linear, growing_area)),
        x.ctypes.data, y.ctypes.data, settings.ctypes.data, ring, ring + ring_bytes, slots,
        down.first_as_words, down.weights, down.count, along.first_as_lanes, along.weights, along.padded_count,
        *x.shape, *window, *size,
    )  # fmt: skip
    return y


def _resample(
    recoloured: int, fixed_point: bool, x: Int, y: Int, settings: Int, ring: Int, lines: Int, slots: Int,
    first_rows: Int, row_weights: Int, row_taps: Int, first_columns: Int, column_weights: Int, margin: Int,
    channels: Int, old_height: Int, old_width: Int, top: Int, left: Int, rows: Int, columns: Int,
    height: Int, width: Int,
) -> None:  # fmt: skip
    """`recoloured` is the number of channels, or 0 if they keep their colours."""
    colours = View(pointer_to(settings), (len(UNCHANGED),), (1,))
    fill = ByteView(pointer_to(settings)).at(4 * len(UNCHANGED) if recoloured else 0)
    kept = View(pointer_to(ring), (slots, channels, width), (channels * width, width, 1))
    start = _most(left, 0)
    visible = Int.of(least(left + columns, old_width)) - start

    def line(channel: Index) -> ByteView:
        """The visible part of a row, which has a margin on either side."""
        return ByteView(pointer_to(lines)).at(channel * (visible + 2 * margin) + margin)

    def source(channel: Index, row: Int) -> ByteView:
        return ByteView(pointer_to(x)).at((channel * old_height + row) * old_width + start)

    def read(row: Int) -> None:
        if recoloured:
            places = [colours[ORDER + c].splat().first_as_index() for c in range(3)] if recoloured == 3 else [Int.of(0)]
            for lanes in vectors(0, visible):
                pixels = [source(c, row).load(lanes).to_float() for c in range(recoloured)]
                for place, value in zip(places, distorted(pixels, colours), strict=True):
                    line(place).store(lanes, _counted(value, 1))
        else:
            for c in loop(channels):
                for lanes in vectors(0, visible):
                    line(c).store(lanes, source(c, row).load(lanes))
        for c in loop(channels):
            before = (left < 0).select(fill[c], line(c)[0])
            after = (left + columns > old_width).select(fill[c], line(c)[visible - 1])
            for j in loop(margin):
                line(c)[j - margin], line(c)[visible + j] = before, after

    def blend_along(into: View) -> None:
        weights = View(pointer_to(column_weights), (margin, width), (width, 1))
        for c in loop(channels):
            for lanes in vectors(0, width):
                first = View(pointer_to(first_columns), (width,), (1,)).load(lanes).bits() + (left - start)
                first = _clipped(first, Bits.of(0 - margin), Bits.of(visible))  # further out, all is as in the margin
                total = Var(Vec.of(0))
                for tap in loop(0, margin, WORD):
                    word = line(c).at(tap).gather(first, lanes)
                    for byte in range(WORD):
                        pixel = ((word >> 8 * byte) & 255).to_float()
                        total.value = fma(pixel, weights[tap + byte].load(lanes), total.value)
                into[c].store(lanes, total.value)

    def row_of(i: Index, tap: Index) -> Int:
        """A row of the image. -1 stands for all the fill above it, and `old_height` for all below."""
        row = _most(top + Words(pointer_to(first_rows))[i] + tap, _most(top, -1))
        return Int.of(least(row, least(top + rows - 1, old_height)))

    def blend_down(i: Index, c: Index, lanes: Lanes) -> Bits:
        def term(tap: Index) -> tuple[Vec, Vec]:
            weight = View(pointer_to(row_weights), (row_taps, height), (height, 1))[tap, i].splat()
            return kept[row_of(i, tap) & (slots - 1), c].load(lanes), weight

        if fixed_point:
            upper, lower = (((_counted(v, ONE) >> 4) * _counted(w, ONE)) >> 16 for v, w in (term(0), term(1)))
            return (upper + lower + 2) >> 2
        total = Var(Vec.of(0))
        for tap in loop(row_taps):
            total.value = fma(*term(tap), total.value)
        return _counted(saturated(total.value), 1)

    done = Var(Int.of(-2))
    for i in loop(height):
        for tap in loop(row_taps):
            with when((row := row_of(i, tap)) > done.value):
                done.value = row
                slot = kept[row & (slots - 1)]
                with when(row.within(old_height)):
                    read(row)
                    blend_along(slot)
                with when(~row.within(old_height)):
                    for c in loop(channels):
                        for lanes in vectors(0, width):
                            slot[c].store(lanes, Bits.of(fill[c]).to_float())
        for c in loop(channels):
            for lanes in vectors(0, width):
                ByteView(pointer_to(y)).at((c * height + i) * width).store(lanes, blend_down(i, c, lanes))


def _counted(x: Vec, parts: int) -> Bits:
    """x * parts as an integer, read off the mantissa. It must be whole and not negative, and `parts` a power of two."""
    return (x + 2**23 / parts).bits() & (2**23 - 1)


def _most(a: Int, b: Index) -> Int:
    return (a > b).select(a, Int.of(b))


def _clipped(x: Bits, low: Bits, high: Bits) -> Bits:
    x = x.less_than(low).select(low.reinterpret(), x.reinterpret()).bits()
    return high.less_than(x).select(high.reinterpret(), x.reinterpret()).bits()
