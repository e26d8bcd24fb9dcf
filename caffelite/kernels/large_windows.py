"""2-D pooling, and max pooling's gradient, for windows that are too large to unroll or whose size varies.

Cells are taken in row-major order, as `stencil` and `unpool` take them, so a result has the same bits from either.
"""

from collections.abc import Iterator
from math import prod

from caffelite.ir.ops.reductions import IDENTITIES
from caffelite.ir.window import Window
from caffelite.jit import (
    Index,
    Int,
    Lanes,
    Launch,
    Span,
    Task,
    Var,
    Vec,
    View,
    grid,
    least,
    loop,
    runtime,
    sweep,
    vectors,
)
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.reductions import COMBINE
from caffelite.kernels.region import Region

_Geometry = tuple[tuple[Index, ...], ...]
"""The size, stride and pad of each axis."""


def pool(kind: str, x: Region, windows: tuple[Window, ...], out: Fusion[Region], machine: Machine) -> Launch:
    """Reduce each window of x. Axes are (image, y, x, channel)."""
    blocks = Blocks.of(out.results[0].shape, machine, effort=prod(w.size for w in windows), granules=[machine.lanes])
    return Launch(_pool, blocks.tasks, (blocks, kind, _geometry(windows), x.view(), out.each(Region.view)))


def _pool(task: Task, blocks: Blocks, kind: str, geometry: _Geometry, x: View, out: Fusion[View]) -> None:
    *outer, channels = blocks.spans(task)
    for n, row, column in sweep(outer):
        window = list(_window(geometry, (row, column), x[n]))
        for lanes in vectors(*channels):
            out[n, row, column].finish(lanes, _reduced(kind, x[n], window, lanes))


def max_unpool(x: Region, dy: Region, windows: tuple[Window, ...], dx: Region, machine: Machine) -> Launch:
    """All are (image, y, x, channel). Windows may overlap, so a task has some channels of an image to itself."""
    images, *space, channels = x.shape
    blocks = Blocks.of((images, channels), machine, effort=3 * prod(space), granules=[machine.lanes])
    return Launch(_max_unpool, blocks.tasks, (blocks, _geometry(windows), x.view(), dy.view(), dx.view()))


def _max_unpool(task: Task, blocks: Blocks, geometry: _Geometry, x: View, dy: View, dx: View) -> None:
    images, channels = blocks.spans(task)
    for n in loop(*images):
        for cell in grid(dx.shape[1:3]):
            for lanes in vectors(*channels):
                dx[n][cell].store(lanes, Vec.of(0.0))
        for output in grid(dy.shape[1:3]):
            window = list(_window(geometry, output, x[n]))
            for lanes in vectors(*channels):
                best, share = _reduced("max", x[n], window, lanes), dy[n][output].load(lanes)
                unclaimed = Var(best > IDENTITIES["max"])
                for cell in sweep(window):
                    wins, old = unclaimed.value & x[n][cell].load(lanes).equals(best), dx[n][cell].load(lanes)
                    dx[n][cell].store(lanes, wins.select(old + share, old))
                    unclaimed.value &= ~wins


def _geometry(windows: tuple[Window, ...]) -> _Geometry:
    return tuple((runtime(w.size), runtime(w.stride), runtime(w.pad)) for w in windows)


def _window(geometry: _Geometry, output: tuple[Index, ...], image: View) -> Iterator[Span]:
    """For each axis, the part of an output's window that lies in the image."""
    for (size, stride, pad), place, length in zip(geometry, output, image.shape, strict=False):
        start = Int.of(place) * stride - pad
        yield start - least(start, 0), least(start + size, length)


def _reduced(kind: str, image: View, window: list[Span], lanes: Lanes) -> Vec:
    total = Var(Vec.of(IDENTITIES[kind]))
    for cell in sweep(window):
        total.value = COMBINE[kind](total.value, image[cell].load(lanes))
    return total.value
