"""Counter-based random numbers: each is a hash of its position and a seed, so any thread can make it, and again."""

from operator import mul

from caffelite.jit import Bits, Index, Launch, Task, View, runtime, sweep, vectors
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced

_WORD = 0xFFFFFFFF  # so that wider lanes give the same numbers


def uniform(seed: Region, positions: Region, out: Fusion[Region], machine: Machine) -> Launch:
    """Numbers in [0, 1) from a seed of two whole numbers. An element's position is its offset in `positions`."""
    positions, *arrays = coalesced([positions, *out.arrays], 0, len(positions.shape))
    blocks = Blocks.of(positions.shape, machine, effort=4, granules=[machine.lanes])
    strides = tuple(map(runtime, positions.strides))
    return Launch(_uniform, blocks.tasks, (blocks, seed.view(), strides, out.holding(arrays).each(Region.view)))


def _uniform(task: Task, blocks: Blocks, seed: View, strides: tuple[Index, ...], out: Fusion[View]) -> None:
    first, second = (mix(Bits.of(seed[half].splat().first_as_index())) for half in range(2))
    *outer, inner = blocks.spans(task)
    for at in sweep(outer):
        counters = Bits.lane_numbers() * strides[-1] + sum(map(mul, at, strides)) + first
        for lanes in vectors(*inner):
            bits = mix(mix(counters + lanes.start * strides[-1]) ^ second)
            out[at].finish(lanes, (bits >> 8).to_float() * 2.0**-24)


def mix(x: Bits) -> Bits:
    """MurmurHash3's finaliser: each bit of x flips each bit of the result half the time."""
    x &= _WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
