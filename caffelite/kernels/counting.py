"""Whole numbers in a row, from which a plan computes the constants that depend on its sizes."""

from caffelite.jit import Bits, Int, Launch, Task, View, runtime, vectors
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region


def count_from(start: int, out: Fusion[Region], machine: Machine) -> Launch:
    """`out` has at most one axis."""
    out = out.each(lambda region: region if region.shape else region._replace(shape=(1,), strides=(1,)))
    blocks = Blocks.of(out.results[0].shape, machine, granules=[machine.lanes])
    return Launch(_count, blocks.tasks, (blocks, runtime(start), out.each(Region.view)))


def _count(task: Task, blocks: Blocks, start: Int, out: Fusion[View]) -> None:
    (span,) = blocks.spans(task)
    for lanes in vectors(*span):
        out.finish(lanes, (Bits.lane_numbers() + (start + lanes.start)).to_float())
