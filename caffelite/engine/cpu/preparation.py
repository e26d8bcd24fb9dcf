"""What a plan needs that depends only on weights and constants: packed weights, folded coefficients and tables."""

from collections.abc import Mapping, Sequence

from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.cpu.primitives import Filters
from caffelite.engine.memory import Memory, Value
from caffelite.engine.prepared import Prepared
from caffelite.engine.recent import Recent
from caffelite.garbage import uncollected
from caffelite.ir.ops.leaves import Constant, Source
from caffelite.ir.tensor import Tensor, topological
from caffelite.kernels.machine import Machine

_LARGE = 1 << 20  # floats


class Preparation(Prepared[Value]):
    def __init__(
        self, tensors: Sequence[Tensor], numbers: Mapping[Tensor, int], machine: Machine, launches: Launches
    ) -> None:
        super().__init__(tensors, numbers, place=machine.target.dtype)
        self._numbers, self._machine, self._launches = numbers, machine, launches
        self._plans: Recent[tuple[Tensor, ...], tuple[Plan, list[Tensor]]] = Recent(4)

    def _compute(self, tensors: Sequence[Tensor], sources: Sequence[Value], again: bool) -> dict[Tensor, Value]:
        values = {x: Value(self._leaf(x, sources)) for x in tensors if not x.inputs}
        for some in _rounds(tuple(x for x in tensors if x.inputs)):
            plan, leaves = self._plans.find(some) or self._plans.keep(some, self._plan(some))
            inputs = [self._leaf(x, sources) for x in leaves]
            outputs = plan.run([memory.address for memory in inputs], (), Workspace(), together=not again)
            values |= zip(some, outputs, strict=True)
        return values

    def _leaf(self, x: Tensor, sources: Sequence[Value]) -> Memory:
        if isinstance(x.op, Constant):
            return Memory.of(x.op.doubles, self._machine.target.dtype)
        return sources[self._numbers[x]].memory

    @uncollected()
    def _plan(self, tensors: Sequence[Tensor]) -> tuple[Plan, list[Tensor]]:
        leaves = [x for x in topological(tensors) if isinstance(x.op, Source | Constant)]
        return Plan([(x, x.order) for x in tensors], leaves, self._machine, self._launches), leaves


def _rounds(tensors: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    """Large transforms go first, so that their temporaries are gone before the other results take their memory."""
    large = {x: None for x in tensors if x.count > _LARGE and isinstance(x.op, Filters)}
    return [some for some in (tuple(large), tuple(x for x in tensors if x not in large)) if some]
