"""What a back end is: `cpu.Program` and `gpu.Program` both make one of these from the results of a traced pass."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from caffelite.engine.memory import Array, Layout, Value
from caffelite.engine.tensor import Order, Tensor, channels_last, plain, topological

Parts = Sequence[tuple[str, Sequence[Tensor]]]
"""The name of each layer or other part of a pass, with what it wrote."""
Receivers = Sequence[tuple[int, Callable[[Array], None]]]
"""Numbers of results, each with a function that wants it as early as can be."""


class Request(NamedTuple):
    tensor: Tensor
    layout: Layout

    @staticmethod
    def of(tensor: Tensor, layout: Layout) -> "Request":
        return Request(tensor, layout if layout == tensor.shape else None)

    @property
    def order(self) -> Order:
        return (channels_last if self.layout else plain)(self.tensor.ndim)


class StepTime(NamedTuple):
    parts: tuple[str, ...]
    """The layers that the step works for, its main one first."""
    algorithm: str
    multiply_adds: int
    seconds: float


class Executable(Protocol):
    def run(self, sources: Sequence[Value], edition: object, receivers: Receivers = ()) -> list[Value]:
        """A value for each request. `edition` is a token that the caller changes whenever a steady source does."""

    def profile(self, sources: Sequence[Value], repeats: int) -> list[StepTime]: ...


class Program(Protocol):
    sources: list[Tensor]
    """What it reads, in the order in which a run takes their values."""
    steady: set[Tensor]
    """What stays the same from run to run, unless somebody changes a parameter."""

    def request(self, result: int, layout: Layout) -> Request: ...

    def plan(self, requests: tuple[Request, ...]) -> Executable:
        """A way to compute just these. How a result is rounded must not depend on which others are asked for."""


def steady_among(nodes: Iterable[Tensor], changed: Collection[Tensor]) -> set[Tensor]:
    """The nodes come inputs first. `changed` are the sources that the pass replaces."""
    steady: set[Tensor] = set()
    for node in nodes:
        if node.learned and node not in changed and steady.issuperset(node.inputs):
            steady.add(node)
    return steady


def owners_of(parts: Parts) -> dict[Tensor, str]:
    """For each node, the first part that needs it."""
    owners: dict[Tensor, str] = {}
    for name, written in parts:
        owners |= dict.fromkeys(topological(written, stop=owners), name)
    return owners
