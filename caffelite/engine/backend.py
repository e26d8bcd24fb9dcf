"""What a back end is: `cpu.Program` and `gpu.Program` both make one of these from the results of a traced pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from typing import NamedTuple, Protocol

from caffelite.engine.memory import Array, Layout, Value
from caffelite.engine.ops.leaves import Source
from caffelite.engine.recent import Recent
from caffelite.engine.tensor import Order, Tensor, channels_last, plain, topological

_PLANS_REMEMBERED = 8

Parts = Sequence[tuple[str, Sequence[Tensor]]]
"""The name of each layer or other part of a pass, with what it wrote."""
Receivers = Sequence[tuple[int, Callable[[Array], None]]]
"""Numbers of results, each with a function that wants it as early as can be."""


class Request(NamedTuple):
    tensor: Tensor
    layout: Layout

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
    def run(self, sources: Sequence[Value], version: object, receivers: Receivers = ()) -> list[Value]:
        """A value for each request. `version` is a token that the caller changes whenever a steady source does.

        It may be called while another thread, or the code that a signal handler interrupted, is inside it.
        """

    def profile(self, sources: Sequence[Value], repeats: int) -> list[StepTime]: ...


class Program(ABC):
    """A traced pass in a back end's own ops, with a plan for each choice of the results to store."""

    def __init__(self, results: Sequence[Tensor], changed: Collection[Tensor]) -> None:
        """`changed` are the sources that the pass replaces, so that nothing derived from them is worth keeping."""
        nodes = topological(results)
        self.sources = [node for node in nodes if isinstance(node.op, Source)]
        """What it reads, in the order in which a run takes their values."""
        self.steady: set[Tensor] = set()
        """What stays the same from run to run, unless somebody changes a parameter."""
        for node in nodes:
            if node.learned and node not in changed and self.steady.issuperset(node.inputs):
                self.steady.add(node)
        self._results = results
        self._plans: Recent[tuple[Request, ...], Executable] = Recent(_PLANS_REMEMBERED)

    def request(self, result: int, layout: Layout) -> Request:
        tensor = self._results[result]
        return Request(tensor, layout if layout == tensor.shape else None)

    def plan(self, requests: tuple[Request, ...]) -> Executable:
        # In a copy of the context, so that no exception leaves a context variable set.
        return self._plans.find(requests) or self._plans.keep(requests, copy_context().run(self._executable, requests))

    @abstractmethod
    def _executable(self, requests: Sequence[Request]) -> Executable:
        """A way to compute just these. How a result is rounded must not depend on which others are asked for."""


def owners_of(parts: Parts) -> dict[Tensor, str]:
    """For each node, the first part that needs it."""
    owners: dict[Tensor, str] = {}
    for name, written in parts:
        owners |= dict.fromkeys(topological(written, stop=owners), name)
    return owners
