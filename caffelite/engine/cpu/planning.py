"""What the CPU's planner knows besides the graph, and how it chooses among algorithms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from caffelite.kernels.machine import Machine

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate(Generic[T]):
    name: str
    cycles: float
    """What the cost model expects."""
    choice: T


class Planning(NamedTuple):
    machine: Machine
    preferred: tuple[str, ...] = ()
    """A candidate whose name begins with one of these wins, whatever it costs."""
    learning: bool = False
    """Whether the weights change from pass to pass, so that the cost of packing them counts. A program sets this."""

    def choose(self, candidates: Iterable[Candidate[T]]) -> T:
        return min(candidates, key=lambda c: (not c.name.startswith(self.preferred), c.cycles)).choice
