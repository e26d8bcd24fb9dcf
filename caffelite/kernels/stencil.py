"""Small 2-D windows over each channel by itself: pooling and depthwise convolution."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache

from caffelite.jit import Bundle, Launch, Target, Task, Vec, View, fma, least, vectors
from caffelite.kernels.blocks import Blocks, ceil_div, sweep
from caffelite.kernels.formula import Fusion
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.region import Region
from caffelite.kernels.window import Image, Window

MOST_TAPS = 49
"""The kernel unrolls its window."""
_MOST_TERMS = 200  # in the unrolled code of a patch


@dataclass(frozen=True)
class _Schedule(Bundle):
    fold: str
    windows: tuple[Window, Window]
    patch: tuple[int, int]
    """The outputs that are made together, so that each input that they share is loaded once."""
    whole: bool
    """Whether the channels fill their last vector."""
    blocks: Blocks


def stencil(
    fold: str,
    x: Region,
    outside: Region,
    weights: Region | None,
    windows: tuple[Window, Window],
    out: Fusion[Region],
    target: Target,
) -> Launch:
    """Fold each window of x, or sum it with `weights` (y, x, channel). Axes are (image, y, x, channel)."""
    images, height, width, channels = out.results[0].shape
    taps = windows[0].size * windows[1].size
    rows, columns = _patch(windows, height, width, target.registers * 2 // 3)
    shape = images, ceil_div(height, rows), ceil_div(width, columns), channels
    blocks = Blocks.of(shape, effort=rows * columns * taps / 2, granules=[target.lanes])
    schedule = _Schedule(fold, windows, (rows, columns), channels % target.lanes == 0, blocks)
    kernel = None if weights is None else weights.view()
    return Launch(_stencil, blocks.tasks, (schedule, Image(x.view(), outside.view()), kernel, out.each(Region.view)))


def _cells(window: Window, outputs: int) -> list[int]:
    return sorted({o * window.stride + t * window.dilation for o in range(outputs) for t in range(window.size)})


@cache
def _patch(windows: tuple[Window, Window], height: int, width: int, sums: int) -> tuple[int, int]:
    """The patch that takes the fewest loads, which come from L2, and the least arithmetic."""
    (down, across), taps = windows, windows[0].size * windows[1].size

    def cost(patch: tuple[int, int]) -> float:
        rows, columns = patch
        each = len(_cells(down, rows)) * len(_cells(across, columns)) + taps / 2 + rows * columns * (taps / 4 + 1) + 4
        return ceil_div(height, rows) * ceil_div(width, columns) * each

    patches = itertools.product(range(1, min(height, 4) + 1), range(1, min(width, 8) + 1))
    return min((patch for patch in patches if patch[0] * patch[1] <= min(sums, _MOST_TERMS // taps)), key=cost)


def _stencil(task: Task, s: _Schedule, image: Image, weights: View | None, out: Fusion[View]) -> None:
    (down, across), (rows, columns), (start, combine) = s.windows, s.patch, FOLDS[s.fold]
    _, height, width, _ = out.results[0].shape
    outputs = list(itertools.product(range(rows), range(columns)))
    readers: dict[tuple[int, int], list[tuple[tuple[int, int], tuple[int, int]]]] = {}
    for (y, x), (i, j) in itertools.product(outputs, itertools.product(range(down.size), range(across.size))):
        cell = y * down.stride + i * down.dilation, x * across.stride + j * across.dilation
        readers.setdefault(cell, []).append(((y, x), (i, j)))

    *outer, channels = s.blocks.spans(task)
    for n, row, column in sweep(outer):
        top, left = least(row * rows, height - rows), least(column * columns, width - columns)  # the last overlaps
        corner = top * down.stride - down.pad, left * across.stride - across.pad
        pixels = {(y, x): image.pixel(n, corner[0] + y, corner[1] + x) for y, x in sorted(readers)}
        destination = out[n].shifted(top, left)
        for lanes in vectors(*channels, whole=s.whole):
            totals = dict.fromkeys(outputs, Vec.of(start))
            kernel: dict[tuple[int, int], Vec] = {}
            for cell, pixel in pixels.items():
                value = pixel.load(lanes)
                for output, tap in readers[cell]:
                    if weights is None:
                        totals[output] = combine(totals[output], value)
                    else:
                        kernel[tap] = kernel[tap] if tap in kernel else weights[tap].load(lanes)
                        totals[output] = fma(value, kernel[tap], totals[output])
            for output, total in totals.items():
                destination[output].finish(lanes, total)
