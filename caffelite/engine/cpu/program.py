"""A traced pass on the CPU: a plan for each choice of results, and the work that only new weights make necessary."""

import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple

from caffelite.engine.cpu.lowering import lower
from caffelite.engine.cpu.plan import Plan, StepTime, Workspace
from caffelite.engine.cpu.thinning import thinned
from caffelite.engine.memory import Layout, Memory, Value
from caffelite.engine.ops.leaves import Constant, Literal, Source
from caffelite.engine.ops.views import ViewOp
from caffelite.engine.recent import Recent
from caffelite.engine.tensor import Order, Tensor, channels_last, plain, rewrite, topological
from caffelite.jit import Target, current_target

_PLANS_REMEMBERED = 8


class Request(NamedTuple):
    tensor: Tensor
    layout: Layout

    @property
    def order(self) -> Order:
        return (channels_last if self.layout else plain)(self.tensor.ndim)


class Program:
    def __init__(
        self,
        results: Sequence[Tensor],
        changed: Container[Tensor],
        parts: Sequence[tuple[str, Sequence[Tensor]]],
        workspace: Workspace,
    ) -> None:
        """`changed` are the sources that the pass replaces, so that nothing derived from them is worth keeping."""
        thin, lowered = thinned(results), dict[Tensor, Tensor]()
        self._results = rewrite([thin[x] for x in results], lowered, lower)
        self._parts = [(name, [lowered[thin[x]] for x in written if thin.get(x) in lowered]) for name, written in parts]
        nodes = topological(self._results)
        self.sources = [node for node in nodes if isinstance(node.op, Source)]
        self._steady: set[Tensor] = set()
        for node in nodes:
            if node.learned and node not in changed and self._steady.issuperset(node.inputs):
                self._steady.add(node)
        self._workspace, self._target = workspace, current_target()
        self._plans: Recent[tuple[Request, ...], Executable] = Recent(_PLANS_REMEMBERED)

    def request(self, result: int, layout: Layout) -> Request:
        tensor = self._results[result]
        return Request(tensor, layout if layout == tensor.shape else None)

    def plan(self, requests: tuple[Request, ...]) -> "Executable":
        return self._plans.find(requests) or self._plans.keep(
            requests, Executable(requests, self.sources, self._steady, self._parts, self._workspace, self._target)
        )


class _Derived:
    """The value of a tensor that depends only on weights and constants, and the serials of the weights that made it."""

    __slots__ = ("serials", "value")

    def __init__(self) -> None:
        self.serials: list[int] | None = None
        self.value = Value(Memory.zeros(0))


_derived: weakref.WeakKeyDictionary[Tensor, _Derived] = weakref.WeakKeyDictionary()
"""Tensors are interned, so plans for other shapes, replays and nets that share weights all find the same entries."""


class Executable:
    """A plan, and what it needs prepared: packed weights, folded coefficients and constants."""

    def __init__(
        self,
        requests: Sequence[Request],
        sources: Sequence[Tensor],
        steady: Container[Tensor],
        parts: Sequence[tuple[str, Sequence[Tensor]]],
        workspace: Workspace,
        target: Target,
    ) -> None:
        self._distinct = list(dict.fromkeys(requests))
        self._places = list(map({request: n for n, request in enumerate(self._distinct)}.__getitem__, requests))
        self._numbers = {source: number for number, source in enumerate(sources)}
        self._parts, self._workspace, self._target = parts, workspace, target

        given = _boundary([request.tensor for request in self._distinct], steady)
        direct = [x for x in given if x in self._numbers]
        self._prepared = [x for x in given if x not in self._numbers]
        self._direct = [self._numbers[x] for x in direct]
        self._entries = [_derived.setdefault(x, _Derived()) for x in self._prepared]
        self._needs = [[self._numbers[x] for x in topological([t]) if x in self._numbers] for t in self._prepared]
        self._weights = sorted({number for needs in self._needs for number in needs})
        self._bound: list[int] | None = None
        self._preparations: Recent[tuple[Tensor, ...], tuple[Plan, list[Tensor]]] = Recent(2)
        results = [(request.tensor, request.order) for request in self._distinct]
        self._plan = Plan(results, direct + self._prepared, target)

    def run(self, sources: Sequence[Value]) -> list[Value]:
        held = self._bind(sources)
        values = [
            Value(memory, request.layout)
            for memory, request in zip(self._plan.run(self._workspace), self._distinct, strict=True)
        ]
        del held
        return [values[place] for place in self._places]

    def profile(self, sources: Sequence[Value], repeats: int) -> list[StepTime]:
        owners: dict[Tensor, str] = {}
        for name, written in self._parts:
            owners |= dict.fromkeys(topological(written, stop=owners), name)
        held = self._bind(sources)
        times = self._plan.time_steps(self._workspace, repeats)
        del held
        return [
            StepTime(
                tuple(dict.fromkeys(owners[x] for x in computes if x in owners)), algorithm, multiply_adds, seconds
            )
            for (algorithm, multiply_adds, computes), seconds in zip(self._plan.steps, times, strict=True)
        ]

    def _bind(self, sources: Sequence[Value]) -> list[Value]:
        """Returns the prepared values, to be held while the plan runs: another thread may replace them meanwhile."""
        self._plan.bind(0, [sources[number].memory for number in self._direct])
        weights, prepared = [sources[number].serial for number in self._weights], [e.value for e in self._entries]
        if weights + [value.serial for value in prepared] != self._bound:
            del prepared
            prepared = self._prepare(sources)
            self._plan.bind(len(self._direct), [value.memory for value in prepared])
            self._bound = weights + [value.serial for value in prepared]
        return prepared

    def _prepare(self, sources: Sequence[Value]) -> list[Value]:
        serials = [[sources[number].serial for number in needs] for needs in self._needs]
        values = {
            x: e.value for x, e, now in zip(self._prepared, self._entries, serials, strict=True) if e.serials == now
        }
        values |= {
            x: Value(Memory.of(x.op.array)) for x in self._prepared if x not in values and isinstance(x.op, Constant)
        }
        if stale := tuple(x for x in self._prepared if x not in values):
            plan, leaves = self._preparations.find(stale) or self._preparations.keep(stale, self._preparation(stale))
            inputs = [
                Memory.of(x.op.array) if isinstance(x.op, Constant) else sources[self._numbers[x]].memory
                for x in leaves
            ]
            plan.bind(0, inputs)
            values |= zip(stale, map(Value, plan.run(Workspace())), strict=True)
        for x, entry, now in zip(self._prepared, self._entries, serials, strict=True):
            entry.serials, entry.value = now, values[x]
        return [values[x] for x in self._prepared]

    def _preparation(self, tensors: Sequence[Tensor]) -> tuple[Plan, list[Tensor]]:
        leaves = [x for x in topological(tensors) if isinstance(x.op, Source | Constant)]
        return Plan([(x, x.order) for x in tensors], leaves, self._target), leaves


def _boundary(roots: Sequence[Tensor], steady: Container[Tensor]) -> list[Tensor]:
    """What a plan takes from outside: sources, and the last steady tensors that are more than a view or a number."""
    given: dict[Tensor, None] = {}
    seen, stack = set(roots), list(roots)
    while stack:
        node = stack.pop()
        if isinstance(node.op, Source) or (node in steady and not isinstance(node.op, ViewOp | Literal)):
            given[node] = None
        else:
            stack += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
    return list(given)
