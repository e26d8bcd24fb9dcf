"""What kernels are scheduled for."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.jit import Target, current_target
from caffelite.jit.target import thread_count
from caffelite.kernels.costs import Caches, Costs

_GROWTH_OF_WEIGHTS = 3  # by padding and by Winograd's transform


class Machine(NamedTuple):
    target: Target
    threads: int
    """It decides only how work is cut into tasks, and never how a result is rounded."""
    caches: Caches = Caches()
    costs: Costs = Costs()

    @staticmethod
    def here() -> Machine:
        return Machine(current_target(), thread_count(), Caches.here())

    def with_weights(self, floats: int) -> Machine:
        """For a pass with so many weights. A few stay in the last cache from run to run, even in a larger form."""
        stay = floats * _GROWTH_OF_WEIGHTS < self.caches.l3
        return self._replace(costs=self.costs._replace(from_memory=self.costs.from_l3)) if stay else self

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def registers(self) -> int:
        return self.target.registers
