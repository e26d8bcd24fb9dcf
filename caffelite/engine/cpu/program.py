"""A traced pass on the CPU."""

import weakref
from collections.abc import Collection, Container, Sequence
from operator import call

from caffelite import debug
from caffelite.engine import backend
from caffelite.engine.backend import Inputs, Parts, Receivers, Request, StepTime, owners_of
from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.lowering import RULES
from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.cpu.planning import Planning
from caffelite.engine.cpu.preparation import Preparation
from caffelite.engine.cpu.rearranging import rearranged
from caffelite.engine.memory import Expendable, Value
from caffelite.garbage import uncollected
from caffelite.ir.expressions import is_recording
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.leaves import Literal, Source
from caffelite.ir.ops.narrowing import widened
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.printing import graph_lines
from caffelite.ir.sizes import hint
from caffelite.ir.tensor import Tensor, rewrite
from caffelite.jit import Evaluator
from caffelite.kernels.machine import Machine


class Program(backend.Program):
    def __init__(
        self,
        results: Sequence[Tensor],
        changed: Collection[int],
        parts: Parts,
        workspace: Workspace,
        expendable: Container[int] = (),
    ) -> None:
        """`expendable` are the serials of the storages whose values may come as Expendable."""
        planning = workspace.planning or Planning(Machine.here())
        better, lowered = rearranged(results, planning.machine.caches), dict[Tensor, Tensor]()
        weights = {x.op.storage: hint(x.count) for x in better if isinstance(x.op, Source) and x.learned}
        machine = planning.machine.with_weights(sum(weights.values()))
        machine = machine._replace(target=machine.target.computing_in(workspace.dtype))
        learning = not weights.keys().isdisjoint(changed)
        lower = Lowering(RULES, planning._replace(machine=machine, learning=learning))
        results = [widened(x) for x in rewrite([better[x] for x in results], lowered, lower)]
        super().__init__(results, changed)
        self._parts = [
            (name, [lowered[better[x]] for x in written if better.get(x) in lowered]) for name, written in parts
        ]
        if debug.wanted("graph"):
            debug.show("graph", "lowered", graph_lines(results, owners_of(self._parts)))
        self._workspace, self._machine = workspace, machine
        self._launches = Launches(shared=False) if is_recording() else workspace.launches
        self._expendable = {x for x in self.sources if isinstance(x.op, Source) and x.op.storage in expendable}

    def _executable(self, requests: Sequence[Request]) -> "Executable":
        return Executable(
            requests,
            self.sources,
            self.steady,
            self._expendable,
            self._parts,
            self._workspace,
            self._machine,
            self._launches,
        )


class Executable:
    """A plan for some of a program's results, with its preparation."""

    @uncollected()
    def __init__(
        self,
        requests: Sequence[Request],
        sources: Sequence[Tensor],
        steady: Container[Tensor],
        expendable: Collection[Tensor],
        parts: Parts,
        workspace: Workspace,
        machine: Machine,
        launches: Launches,
    ) -> None:
        distinct = {request: number for number, request in enumerate(dict.fromkeys(requests))}
        self._places = [distinct[request] for request in requests] if len(distinct) < len(requests) else None
        self._parts, self._workspace = parts, workspace

        numbers = {source: number for number, source in enumerate(sources)}
        given = _boundary([request.tensor for request in distinct], steady)
        varying = [x for x in given if x not in steady]
        weights, prepared = ([x for x in given if x in steady and (x in numbers) is direct] for direct in (True, False))
        self._varying, self._weights = ([numbers[x] for x in some] for some in (varying, weights))
        self._preparation = Preparation(prepared, numbers, machine, workspace.launches)
        self._steady: tuple[object, list[weakref.ref[Value]], list[int]] = None, [], []
        """The last version of the weights, the values prepared from it, and the addresses of both."""
        results = [(request.tensor, request.order) for request in distinct]
        self._plan = Plan(results, varying + weights + prepared, machine, launches, expendable)
        self._overwritable = [(result, numbers[x]) for result, x in self._plan.overwritable.items()]

    def run(self, inputs: Inputs, receivers: Receivers = ()) -> list[Value]:
        sources, version, variables = inputs
        given, held = self._locate(sources, version)
        if receivers and self._places:
            receivers = [(self._places[result], receive) for result, receive in receivers]
        homes = []
        for result, number in self._overwritable:
            if type(sources[number]) is Expendable:
                homes.append((result, sources[number].memory))
        values = self._plan.run(given, variables, self._workspace, receivers, homes=homes)
        del held
        return values if self._places is None else [values[place] for place in self._places]

    def profile(self, inputs: Inputs, repeats: int) -> list[StepTime]:
        owners = owners_of(self._parts)
        sources, version, variables = inputs
        given, held = self._locate(sources, version)
        times = self._plan.time_steps(given, variables, self._workspace, repeats)
        del held
        steps = self._plan.steps
        counts = Evaluator([multiply_adds for _, multiply_adds, _ in steps])(variables) or ()
        return [
            StepTime(tuple(dict.fromkeys(owners[x] for x in computes if x in owners)), algorithm, count, seconds)
            for (algorithm, _, computes), count, seconds in zip(steps, counts, times, strict=False)
        ]

    def _locate(self, sources: Sequence[Value], version: object) -> tuple[list[int], Sequence[Value | None]]:
        """The addresses of what the plan is given, and the prepared values among it.

        Those must be held while the plan runs, since another thread may replace them meanwhile.
        """
        last_version, references, steady = self._steady
        held = [*map(call, references)]
        if version is not last_version or None in held:
            held.clear()  # so that what is outdated makes room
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
