"""Gathering rows by index, and adding rows up by index. No index, however wrong, reaches outside the table."""

from caffelite.ir.sizes import ceil_div, smaller
from caffelite.jit import Index, Int, Lanes, Launch, Task, Vec, View, least, loop, vectors, when
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region

_STRIP = 512
"""How many columns are summed at a time."""
_SUMS = 64 * 1024
"""How many sums a thread holds at a time. They stay in its cache."""


def gather(table: Region, indices: Region, out: Fusion[Region], machine: Machine) -> Launch:
    blocks = Blocks.of(out.results[0].shape, machine, granules=[machine.lanes])
    return Launch(_gather, blocks.tasks, (blocks, table.view(), indices.view(), out.each(Region.view)))


def _gather(task: Task, blocks: Blocks, table: View, indices: View, out: Fusion[View]) -> None:
    rows, columns = blocks.spans(task)
    for row in loop(*rows):
        source = table[_clamped(indices[row], table.shape[0])]
        for lanes in vectors(*columns):
            out[row].finish(lanes, source.load(lanes))


def scatter_add(x: Region, indices: Region, out: Fusion[Region], machine: Machine) -> Launch:
    """Each task owns a block of the result and looks through all the indices, so every sum has one order."""
    shape = out.results[0].shape
    width = smaller(_STRIP, ceil_div(shape[1], machine.lanes) * machine.lanes)
    blocks = Blocks.sized(shape, (smaller(_SUMS // width, Blocks.of(shape, machine).block[0]), width))
    return Launch(_scatter_add, blocks.tasks, (blocks, x.view(), indices.view(), out.each(Region.view)), _SUMS)


def _scatter_add(task: Task, blocks: Blocks, x: View, indices: View, out: Fusion[View]) -> None:
    (top, bottom), (left, right) = blocks.spans(task)
    height, width = bottom - top, blocks.block[1]
    sums, x, out = View(task.scratch, (height, width), (width, 1)), x.shifted(0, left), out.shifted(top, left)
    for row in loop(height):
        for lanes in vectors(0, width, whole=True):
            sums[row].store(lanes, Vec.of(0.0))
    for number in loop(indices.shape[0]):
        place = _clamped(indices[number], blocks.shape[0]) - top
        with when(place.within(height)):
            for lanes in vectors(0, right - left):
                whole = Lanes(lanes.start)
                sums[place].store(whole, sums[place].load(whole) + x[number].load(lanes))
    for row in loop(height):
        for lanes in vectors(0, right - left):
            out[row].finish(lanes, sums[row].load(Lanes(lanes.start)))


def _clamped(index: View, rows: Index) -> Int:
    return Int.of(least(index.splat().first_as_index(), rows - 1))
