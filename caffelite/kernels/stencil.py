"""Small 2-D windows with vectors along the channels: pooling, and convolution that is depthwise or in narrow groups."""

from __future__ import annotations

import itertools
from functools import lru_cache, partial

import numpy as np

from caffelite.ir.ops.reductions import IDENTITIES
from caffelite.ir.records import record
from caffelite.ir.sizes import below, ceil_div, hint, is_symbolic, same
from caffelite.ir.window import Window
from caffelite.jit import (
    Bundle,
    Index,
    Lanes,
    Launch,
    Task,
    Var,
    Vec,
    View,
    either,
    fma,
    lane_count,
    least,
    loop,
    sweep,
    vectors,
)
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.image import Image
from caffelite.kernels.machine import Machine
from caffelite.kernels.reductions import COMBINE
from caffelite.kernels.region import Region

MOST_TAPS = 49
"""The kernel unrolls its window."""
FEWEST_CHANNELS = 4
"""Its vectors lie along the channels."""
_MOST_TERMS = 400  # in the unrolled code of a patch. Under 7x7 that is 8 sums, which keep two FMA units busy
_ROOMY = 24  # a side that most patches divide


Place = tuple[int, ...]


@record
class _Schedule(Bundle):
    kind: str
    windows: tuple[Window, Window]
    patch: tuple[int, int]
    """The outputs that are made together, so that each input that they share is loaded once."""
    whole: bool
    """Whether the channels fill their last vector."""
    blocks: Blocks
    group: int = 1
    """How many neighbouring channels each output sums. It divides a vector."""


def stencil(
    kind: str,
    x: Region,
    outside: Region,
    weights: Region | None,
    windows: tuple[Window, Window],
    out: Fusion[Region],
    machine: Machine,
) -> Launch:
    """Fold each window of x, or sum it with `weights` (y, x, turn, channel). Axes are (image, y, x, channel).

    A group has as many turns as channels. Between turns, each sum moves down to the next lane of its group, cyclically.
    So it meets every channel, and ends in its own lane.
    """
    images, height, width, channels = out.results[0].shape
    taps, kernel = windows[0].size * windows[1].size, None if weights is None else weights.view()
    image, group = Image(x.view(), outside.view()), 1 if weights is None else weights.shape[2]

    def launch(rows: int, columns: int) -> Launch:
        shape = images, ceil_div(height, rows), ceil_div(width, columns), channels
        blocks = Blocks.of(shape, machine, effort=rows * columns * taps * group // 2, granules=[machine.lanes])
        schedule = _Schedule(kind, windows, (rows, columns), same(channels % machine.lanes, 0), blocks, group)
        return Launch(_stencil, blocks.tasks, (schedule, image, kernel, out.each(Region.view)))

    def best(side: int) -> tuple[int, int]:
        """The best patch, if each side that varies were this long."""
        sides = (side if is_symbolic(size) else hint(size) for size in (height, width))
        return _patch(windows, *sides, machine.registers // 2)

    def cost(patch: tuple[int, int]) -> int:
        return ceil_div(height, patch[0]) * ceil_div(width, patch[1]) * _patch_cost(windows, patch)

    large, small = best(_ROOMY), best(2)  # a side that varies is at least 2
    fits = below(large[0], height + 1) * below(large[1], width + 1)
    return either(fits * below(cost(large), cost(small)), partial(launch, *large), partial(launch, *small))


def _cells(window: Window, outputs: int) -> list[int]:
    return sorted({o * window.stride + t * window.dilation for o in range(outputs) for t in range(window.size)})


def _patch_cost(windows: tuple[Window, Window], patch: tuple[int, int]) -> int:
    """Its loads, which come from L2, and its arithmetic, in quarters of a cycle."""
    (down, across), (rows, columns), taps = windows, patch, windows[0].size * windows[1].size
    return 4 * len(_cells(down, rows)) * len(_cells(across, columns)) + 2 * taps + rows * columns * (taps + 4) + 16


@lru_cache(maxsize=1024)
def _patch(windows: tuple[Window, Window], height: int, width: int, sums: int) -> tuple[int, int]:
    """The patch of at most so many `sums` that covers an image most cheaply."""
    most = min(sums, _MOST_TERMS // (windows[0].size * windows[1].size))
    patches = itertools.product(range(1, min(height, 4) + 1), range(1, min(width, 8) + 1))
    return min(
        (patch for patch in patches if patch[0] * patch[1] <= most),
        key=lambda patch: ceil_div(height, patch[0]) * ceil_div(width, patch[1]) * _patch_cost(windows, patch),
    )


def _readers(s: _Schedule) -> dict[Place, list[tuple[Place, Place]]]:
    """For each input cell of a patch, in row-major order: the outputs that read it, and by which tap."""
    down, across = s.windows
    readers: dict[Place, list[tuple[Place, Place]]] = {}
    for (y, x), (i, j) in itertools.product(np.ndindex(s.patch), np.ndindex(down.size, across.size)):
        cell = y * down.stride + i * down.dilation, x * across.stride + j * across.dilation
        readers.setdefault(cell, []).append(((y, x), (i, j)))
    return dict(sorted(readers.items()))


def _pixels(s: _Schedule, image: Image, n: Index, top: Index, left: Index) -> dict[Place, View]:
    """The input cells of the patch whose first output is at (top, left)."""
    down, across = s.windows
    corner = top * down.stride - down.pad, left * across.stride - across.pad
    return {(y, x): image.pixel(n, corner[0] + y, corner[1] + x) for y, x in _readers(s)}


def _stencil(task: Task, s: _Schedule, image: Image, weights: View | None, out: Fusion[View]) -> None:
    (rows, columns), (_, height, width, _) = s.patch, out.results[0].shape
    *outer, channels = s.blocks.spans(task)
    for n, row, column in sweep(outer):
        top, left = least(row * rows, height - rows), least(column * columns, width - columns)  # the last overlaps
        pixels, destination = _pixels(s, image, n, top, left), out[n].shifted(top, left)
        for lanes in vectors(*channels, whole=s.whole):
            totals = {output: Var(Vec.of(IDENTITIES[s.kind])) for output in np.ndindex(s.patch)}
            for turn in loop(s.group) if s.group > 1 else [0]:
                sums = {output: _rotated(total.value, s.group) for output, total in totals.items()}
                _take_in(s, sums, pixels, weights, turn, lanes)
                for output, total in totals.items():
                    total.value = sums[output]
            for output, total in totals.items():
                destination[output].finish(lanes, total.value)


def _take_in(
    s: _Schedule, sums: dict[Place, Vec], pixels: dict[Place, View], weights: View | None, turn: Index, lanes: Lanes
) -> None:
    """Add each output's window to its sum."""
    kernel: dict[Place, Vec] = {}
    for cell, readers in _readers(s).items():
        value = pixels[cell].load(lanes)
        for output, tap in readers:
            if weights is None:
                sums[output] = COMBINE[s.kind](sums[output], value)
            else:
                kernel[tap] = kernel[tap] if tap in kernel else weights[tap][turn].load(lanes)
                sums[output] = fma(value, kernel[tap], sums[output])


def _rotated(x: Vec, group: int) -> Vec:
    """Each lane takes the value of the next one in its group."""
    return x.shuffle(x, [lane - lane % group + (lane + 1) % group for lane in range(lane_count())])


def stencil_gradient(
    x: Region, dy: Region, zeros: Region, windows: tuple[Window, Window], sums: Region, machine: Machine
) -> Launch:
    """The gradient of a weighted stencil's weights, for each image by itself. All are (image, y, x, channel)."""
    images, height, width, channels = dy.shape
    taps = windows[0].size * windows[1].size
    most = min(machine.registers, _MOST_TERMS // taps) // 2  # the taps' sums need registers too
    patch = _patch(windows, 8, 8, most)  # it decides the order of the sums, so it ignores the size
    blocks = Blocks.of((images, channels), machine, effort=height * width * taps // 2, granules=[4 * machine.lanes])
    schedule = _Schedule("sum", windows, patch, same(channels % machine.lanes, 0), blocks)
    views = Image(x.view(), zeros.view()), Image(dy.view(), zeros.view()), sums.view()
    return Launch(_stencil_gradient, blocks.tasks, (schedule, *views))


def _stencil_gradient(task: Task, s: _Schedule, image: Image, dy: Image, sums: View) -> None:
    (images, channels), (_, height, width, _) = s.blocks.spans(task), dy.pixels.shape
    taps = list(np.ndindex(s.windows[0].size, s.windows[1].size))
    for n in loop(*images):
        for lanes in vectors(*channels, whole=s.whole):
            for tap in taps:
                sums[n][tap].store(lanes, Vec.of(0.0))
        for top in loop(0, height, s.patch[0]):
            for left in loop(0, width, s.patch[1]):
                pixels = _pixels(s, image, n, top, left)
                outputs = {(y, x): dy.pixel(n, top + y, left + x) for y, x in np.ndindex(s.patch)}
                for lanes in vectors(*channels, whole=s.whole):
                    gradients: dict[Place, Vec] = {output: pixel.load(lanes) for output, pixel in outputs.items()}
                    totals = dict.fromkeys(taps, Vec.of(0.0))
                    for cell, readers in _readers(s).items():
                        value = pixels[cell].load(lanes)
                        for output, tap in readers:
                            totals[tap] = fma(value, gradients[output], totals[tap])
                    for tap, total in totals.items():
                        sums[n][tap].store(lanes, sums[n][tap].load(lanes) + total)
