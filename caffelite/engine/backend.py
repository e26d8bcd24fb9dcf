"""What a back end is: `cpu.Program` and `gpu.Program` both make one of these from the results of a traced pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Sequence
from contextvars import copy_context
from typing import NamedTuple, Protocol

from caffelite.engine.memory import Array, Value
from caffelite.engine.recent import Recent
from caffelite.ir.expressions import is_recording
from caffelite.ir.ops.leaves import Source
from caffelite.ir.sizes import identity
from caffelite.ir.tensor import Op, Order, Tensor, channels_last, plain, topological
from caffelite.jit import Variables

_PLANS_REMEMBERED = 8

Parts = Sequence[tuple[str, Sequence[Tensor]]]
"""The name of each layer or other part of a pass, with what it wrote."""
Receivers = Sequence[tuple[int, Callable[[Array], None]]]
"""Numbers of results, each with a function that wants it as early as can be."""
Inputs = tuple[list[Value], object, Variables]
"""What a run takes: the sources' values, a token that changes whenever a steady one does, and the variables' values."""


class Request(NamedTuple):
    tensor: Tensor
    channels_last: bool

    @property
    def order(self) -> Order:
        return (channels_last if self.channels_last else plain)(self.tensor.ndim)


class StepTime(NamedTuple):
    parts: tuple[str, ...]
    """The layers that the step works for, its main one first."""
    algorithm: str
    multiply_adds: int
    seconds: float


class Executable(Protocol):
    def run(self, inputs: Inputs, receivers: Receivers = ()) -> list[Value]:
        """A value for each request.

        It may be called while another thread, or the code that a signal handler interrupted, is inside it.
        """

    def profile(self, inputs: Inputs, repeats: int) -> list[StepTime]: ...


class Program(ABC):
    """A traced pass in a back end's own ops, with a plan for each choice of the results to store."""

    def __init__(self, results: Sequence[Tensor], changed: Collection[int]) -> None:
        """`changed` are the serials of the storages that the pass writes. What is made from those is not kept."""
        nodes = topological(results)
        self.sources = [node for node in nodes if isinstance(node.op, Source)]
        """What it reads, in the order in which a run takes their values."""
        self.steady: set[Tensor] = set()
        """What stays the same from run to run, unless somebody changes a parameter."""
        for node in nodes:
            if node.learned and self.steady.issuperset(node.inputs) and not varies(node.op, changed):
                self.steady.add(node)
        self._results = results
        self._plans: Recent[tuple[Request, ...], Executable] = Recent(_PLANS_REMEMBERED)

    def request(self, result: int, channels_last: bool) -> Request:
        tensor = self._results[result]
        return Request(tensor, channels_last and tensor.ndim > 3)

    def plan(self, requests: tuple[Request, ...]) -> Executable:
        # In a copy of the context, so that no exception leaves a context variable set.
        return self._plans.find(requests) or self._plans.keep(requests, copy_context().run(self._executable, requests))

    @abstractmethod
    def _executable(self, requests: Sequence[Request]) -> Executable:
        """A plan that computes just these. How a result is rounded must not depend on which others are asked for."""


def varies(op: Op, changed: Container[int]) -> bool:
    """Whether the op reads one of the `changed` storages, or holds a Size."""
    return (isinstance(op, Source) and op.storage in changed) or (is_recording() and identity(op) is not op)


def owners_of(parts: Parts) -> dict[Tensor, str]:
    """For each node, the first part that needs it."""
    owners: dict[Tensor, str] = {}
    for name, written in parts:
        owners |= dict.fromkeys(topological(written, stop=owners), name)
    return owners
