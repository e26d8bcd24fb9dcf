"""A traced pass on the CPU."""

import weakref
from collections.abc import Collection, Container, Sequence
from operator import call

from caffelite.engine import backend
from caffelite.engine.backend import Parts, Receivers, Request, StepTime, owners_of
from caffelite.engine.cpu.convolution import learning
from caffelite.engine.cpu.lowering import lower
from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.cpu.preparation import Preparation
from caffelite.engine.cpu.rearranging import rearranged
from caffelite.engine.memory import Value
from caffelite.engine.ops.leaves import Literal, Source
from caffelite.engine.ops.narrowing import widened
from caffelite.engine.ops.views import ViewOp
from caffelite.engine.tensor import Tensor, rewrite
from caffelite.garbage import uncollected
from caffelite.jit import Target, current_target


class Program(backend.Program):
    def __init__(
        self,
        results: Sequence[Tensor],
        changed: Collection[Tensor],
        parts: Parts,
        workspace: Workspace,
    ) -> None:
        better, lowered = rearranged(results), dict[Tensor, Tensor]()
        token = learning.set(any(source.learned for source in changed))
        try:
            results = [widened(x) for x in rewrite([better[x] for x in results], lowered, lower)]
        finally:
            learning.reset(token)
        super().__init__(results, changed)
        self._parts = [
            (name, [lowered[better[x]] for x in written if better.get(x) in lowered]) for name, written in parts
        ]
        self._workspace, self._target = workspace, current_target()

    def _executable(self, requests: Sequence[Request]) -> "Executable":
        return Executable(requests, self.sources, self.steady, self._parts, self._workspace, self._target)


class Executable:
    """A plan for some of a program's results, with its preparation."""

    @uncollected()
    def __init__(
        self,
        requests: Sequence[Request],
        sources: Sequence[Tensor],
        steady: Container[Tensor],
        parts: Parts,
        workspace: Workspace,
        target: Target,
    ) -> None:
        distinct = {request: number for number, request in enumerate(dict.fromkeys(requests))}
        self._layouts = [request.layout for request in distinct]
        self._places = [distinct[request] for request in requests] if len(distinct) < len(requests) else None
        self._parts, self._workspace = parts, workspace

        numbers = {source: number for number, source in enumerate(sources)}
        given = _boundary([request.tensor for request in distinct], steady)
        varying = [x for x in given if x not in steady]
        weights, prepared = ([x for x in given if x in steady and (x in numbers) is direct] for direct in (True, False))
        self._varying, self._weights = ([numbers[x] for x in some] for some in (varying, weights))
        self._preparation = Preparation(prepared, numbers, target)
        self._steady: tuple[object, list[weakref.ref[Value]], list[int]] = None, [], []
        """The last version of the weights, the values prepared from it, and the addresses of both."""
        self._plan = Plan([(r.tensor, r.order) for r in distinct], varying + weights + prepared, target)

    def run(self, sources: Sequence[Value], version: object, receivers: Receivers = ()) -> list[Value]:
        given, held = self._locate(sources, version)
        if receivers and self._places:
            receivers = [(self._places[result], receive) for result, receive in receivers]
        values = [*map(Value, self._plan.run(given, self._workspace, receivers), self._layouts)]
        del held
        return values if self._places is None else [values[place] for place in self._places]

    def profile(self, sources: Sequence[Value], repeats: int) -> list[StepTime]:
        owners = owners_of(self._parts)
        given, held = self._locate(sources, version=object())
        times = self._plan.time_steps(given, self._workspace, repeats)
        del held
        return [
            StepTime(
                tuple(dict.fromkeys(owners[x] for x in computes if x in owners)), algorithm, multiply_adds, seconds
            )
            for (algorithm, multiply_adds, computes), seconds in zip(self._plan.steps, times, strict=True)
        ]

    def _locate(self, sources: Sequence[Value], version: object) -> tuple[list[int], Sequence[Value | None]]:
        """The addresses of what the plan is given, and the prepared values among it.

        Those must be held while the plan runs, since another thread may replace them meanwhile.
        """
        last_version, references, steady = self._steady
        held = [*map(call, references)]
        if version is not last_version or None in held:
            prepared = list(self._preparation.bring_up_to_date(sources).values())
            weights = [sources[number] for number in self._weights]
            steady = [value.memory.address for value in weights + prepared]
            self._steady, held = (version, [*map(weakref.ref, prepared)], steady), [*prepared]
        return [sources[number].memory.address for number in self._varying] + steady, held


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
