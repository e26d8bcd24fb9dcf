"""The gradient of 2-D max pooling: each window's goes to the first cell that has the window's maximum."""

from functools import partial
from math import prod

import numpy as np

from caffelite.ir.ops.reductions import LARGEST
from caffelite.ir.sizes import below, ceil_div, same
from caffelite.ir.window import Window
from caffelite.jit import Index, Int, Launch, Span, Task, Var, Vec, View, either, least, loop, sweep, vectors
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.image import Image
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region


def unpool(
    x: Region, lowest: Region, dy: Region, windows: tuple[Window, Window], dx: Region, machine: Machine
) -> Launch:
    """All are (image, y, x, channel). Windows may overlap, so a task has some channels of an image to itself."""
    images, *space, channels = x.shape
    # Parts of a pixel take up to twice as long as whole ones, so channels are cut only to give the threads their tasks.
    parts, granule = ceil_div(2 * machine.threads, images), 2 * machine.lanes
    width = ceil_div(channels, parts * granule) * granule
    blocks = Blocks.of((images, channels), machine, effort=3 * prod(space), granules=[width])
    whole, views = same(channels % machine.lanes, 0), (Image(x.view(), lowest.view()), dy.view(), dx.view())

    def launch(tiled: bool) -> Launch:
        return Launch(_unpool, blocks.tasks, (blocks, windows, tiled, whole, *views), scratch=channels)

    axes = zip(windows, dy.shape[1:3], space, strict=True)
    tiled = prod((w.size == w.stride) * below(size + w.pad, count * w.size + 1) for w, count, size in axes)
    return either(tiled, partial(launch, tiled=True), partial(launch, tiled=False))


def _unpool(
    task: Task, blocks: Blocks, windows: tuple[Window, Window], tiled: bool, whole: bool, x: Image, dy: View, dx: View
) -> None:
    """If the windows are `tiled`, each cell is in exactly one, and its gradient is stored instead of added."""
    (down, across), (images, channels) = windows, blocks.spans(task)
    gradient = Image(dx, View(task.scratch, dx.shape[-1:], (1,)))
    height, width = dx.shape[1:3]

    def clear(n: Index, rows: Span) -> None:
        for at in () if tiled else sweep([rows, (0, width)]):
            for lanes in vectors(*channels, whole=whole):
                dx[n][at].store(lanes, Vec.of(0.0))

    def spread(n: Index, top: Index, left: Index, shares: View) -> None:
        cells = [(n, top + i, left + j) for i, j in np.ndindex(down.size, across.size)]
        sources, destinations = ([image.pixel(*cell) for cell in cells] for image in (x, gradient))
        for lanes in vectors(*channels, whole=whole):
            best, winner = Vec.of(-LARGEST), Vec.of(-1.0)
            for tap, source in enumerate(sources):
                better = (value := source.load(lanes)) > best
                best, winner = better.select(value, best), better.select(float(tap), winner)
            share = shares.load(lanes)
            for tap, destination in enumerate(destinations):
                old = Vec.of(0.0) if tiled else destination.load(lanes)
                destination.store(lanes, winner.equals(float(tap)).select(old + share, old))

    for n in loop(*images):
        cleared = Var(Int.of(0))  # rows, each just before its first window, so that it is still in the cache then
        for row in loop(dy.shape[1]):
            top = row * down.stride - down.pad
            reached = Int.of(least(top + down.size, height))
            clear(n, (cleared.value, reached))
            cleared.value = reached
            for column in loop(dy.shape[2]):
                spread(n, top, column * across.stride - across.pad, dy[n, row, column])
        clear(n, (cleared.value, height))
