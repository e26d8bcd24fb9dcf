"""The one table of what things cost on a core. The planner's choices follow from it, never from timing.

Cycles are those of a core that starts two FMAs and two loads in each. `scripts/fit_costs.py` fits the table anew.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


class Caches(NamedTuple):
    """Sizes in floats. The defaults stand where the system does not tell."""

    l1: int = 8 * 1024
    l2: int = 256 * 1024
    l3: int = 8 * 1024 * 1024

    @staticmethod
    @cache
    def here() -> Caches:
        sizes = {}
        for folder in _CACHES.glob("index*"):
            with suppress(OSError, ValueError):
                level, kind, size = ((folder / name).read_bytes().strip() for name in ("level", "type", "size"))
                if kind != b"Instruction" and int(level) <= len(Caches._fields):
                    sizes[f"l{int(level)}"] = int(size.removesuffix(b"K")) * 1024 // 4
        return Caches(**{level: size for level, size in sizes.items() if size})

    @property
    def room(self) -> int:
        """What a task may count on keeping in its core's second cache."""
        return self.l2 * 25 // 32


class Costs(NamedTuple):
    """All are in cycles."""

    fma_latency: float = 4
    load: float = 0.04
    """For each load in a product's step, besides its slot."""
    tile: float = 15
    """For starting and ending a tile, besides one cycle for each of its sums."""
    finding_a_row: float = 4
    """For each axis, where a tile's rows are not in line."""

    from_l2: float = 0.16
    """For a float of a panel that does not stay in the first cache. The next three are for a float too."""
    from_l3: float = 0.25
    from_memory: float = 0.65
    packing: float = 0.1

    task: float = 150
    sharing: float = 3200
    """For getting another core started, and hearing back from it."""

    transform: float = 3.4
    """For moving a vector of one point into Winograd's domain or back. It is mostly traffic with the second cache."""
    large_transform: float = 5.9
    """The same, in a patch of more points than there are registers."""
    filter_transform: float = 2
    """For a vector of weights at one point."""
    folding: float = 1
    """For a float of an input whose stride is folded into its channels."""
    unfolding: float = 50
    """For a float of such a layer's weight gradient, which is summed in the folded shape and then put back."""

    marking: float = 4
    """For noting which elements of a vector are zero. It mostly waits for another cache."""
    chunk: float = 24
    """For a row's chunk, besides one cycle for each vector. It is mostly the partial sums' way to the second cache."""
    warming: float = 0.074
    """For bringing a float of a chunk into the first cache."""

    direct_gradient: float = 0.6
    """For a vector's multiply-add in a weight gradient's direct product, with the copies that it needs."""
