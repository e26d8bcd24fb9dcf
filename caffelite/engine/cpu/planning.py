"""What the CPU's planner knows besides the graph, and how it chooses among algorithms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from caffelite import debug
from caffelite.ir.printing import op_text
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Tensor
from caffelite.kernels.machine import Machine

T = TypeVar("T")


@record
class Candidate(Generic[T]):
    name: str
    cycles: float
    """What the cost model expects. Only those of one choice can be compared."""
    choice: T


def _print(op: Op, inputs: Sequence[Tensor], ranking: Sequence[Candidate[Any]]) -> None:
    if len(ranking) > 1 and debug.wanted("choices"):
        title = f"{op_text(op)} of {' and '.join(op_text(x.shape) for x in inputs)}, the chosen one first"
        debug.show("choices", title, (f"{candidate.cycles:14,.0f}  {candidate.name}" for candidate in ranking))


class Planning(NamedTuple):
    machine: Machine
    preferred: tuple[str, ...] = ()
    """A candidate whose name begins with one of these wins, whatever it costs."""
    observer: Callable[[Op, Sequence[Tensor], Sequence[Candidate[Any]]], None] = _print
    """It is shown each choice: the op, its inputs, and the candidates from the chosen one down."""
    learning: bool = False
    """Whether the weights change from pass to pass, so that the cost of packing them counts. A program sets this."""

    def choose(self, op: Op, inputs: Sequence[Tensor], candidates: Iterable[Candidate[T]]) -> T:
        ranking = sorted(candidates, key=lambda c: (not c.name.startswith(self.preferred), c.cycles))
        self.observer(op, inputs, ranking)
        return ranking[0].choice
