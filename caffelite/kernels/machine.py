"""What kernels are scheduled for."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.jit import Target, current_target
from caffelite.jit.target import thread_count
from caffelite.kernels.costs import Caches, Costs


class Machine(NamedTuple):
    target: Target
    threads: int
    """It decides only how work is cut into tasks, and never how a result is rounded."""
    caches: Caches = Caches()
    costs: Costs = Costs()

    @staticmethod
    def here() -> Machine:
        return Machine(current_target(), thread_count(), Caches.here())

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def registers(self) -> int:
        return self.target.registers
