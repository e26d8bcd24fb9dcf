"""Counter-based random numbers: each is a hash of its position and a seed, so any thread can make it, and again."""

from caffelite.jit import Bits, Launch, Task, View, vectors
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region

_WORD = 0xFFFFFFFF  # so that wider lanes give the same numbers


def uniform(seed: Region, y: Region, machine: Machine) -> Launch:
    """Fill the one axis of y from [0, 1). The seed is two whole numbers."""
    blocks = Blocks.of(y.shape, machine, effort=4, granules=[machine.lanes])
    return Launch(_uniform, blocks.tasks, (blocks, seed.view(), y.view()))


def _uniform(task: Task, blocks: Blocks, seed: View, y: View) -> None:
    first, second = (mix(Bits.of(seed[half].splat().first_as_index())) for half in range(2))
    (span,) = blocks.spans(task)
    for lanes in vectors(*span):
        y.store(lanes, (mix(mix(Bits.lane_numbers() + lanes.start + first) ^ second) >> 8).to_float() * 2.0**-24)


def mix(x: Bits) -> Bits:
    """MurmurHash3's finaliser: each bit of x flips each bit of the result half the time."""
    x &= _WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD
    return x ^ (x >> 16)
