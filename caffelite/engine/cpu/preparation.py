"""What a plan needs that depends only on weights and constants: packed weights, folded coefficients and tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.cpu.unpacking import packed_source, unpacked
from caffelite.engine.memory import Loaded, Memory, Value
from caffelite.engine.prepared import Prepared
from caffelite.engine.recent import Recent
from caffelite.garbage import uncollected
from caffelite.ir.ops.leaves import Constant, Source
from caffelite.ir.tensor import Tensor, topological
from caffelite.kernels.machine import Machine

_ROUND = 1 << 21  # floats


class _Round(NamedTuple):
    tensors: list[Tensor]
    leaves: list[Tensor]
    plan: Plan


class Preparation(Prepared[Value]):
    def __init__(
        self, tensors: Sequence[Tensor], numbers: Mapping[Tensor, int], machine: Machine, launches: Launches
    ) -> None:
        super().__init__(tensors, numbers, place=machine.target.dtype)
        self._numbers, self._machine, self._launches = numbers, machine, launches
        self._rounds: Recent[tuple[Tensor, ...], list[_Round]] = Recent(4)

    def _compute(self, tensors: Sequence[Tensor], sources: Sequence[Value], again: bool) -> dict[Tensor, Value]:
        values = {x: Value(self._leaf(x, sources)) for x in tensors if not x.inputs}
        made = tuple(x for x in tensors if x.inputs)
        for some, leaves, plan in self._rounds.find(made) or self._rounds.keep(made, self._plan(made)):
            inputs = [self._leaf(x, sources) for x in leaves]
            outputs = plan.run([memory.address for memory in inputs], (), Workspace(), together=not again)
            del inputs
            for x, value in zip(some, outputs, strict=True):
                values[x] = value
                self._stand_in(x, value, sources)
        return values

    def _stand_in(self, x: Tensor, packed: Value, sources: Sequence[Value]) -> None:
        """Let the value of x replace the loaded weights that it was made from, if it has all of them."""
        if (source := packed_source(x)) is not None:
            weights = sources[self._numbers[source]]
            if type(weights) is Loaded and weights.size == source.count * self._machine.target.dtype.itemsize:
                weights.shed(partial(unpacked, x, packed, self._machine))

    def _leaf(self, x: Tensor, sources: Sequence[Value]) -> Memory:
        if isinstance(x.op, Constant):
            return Memory.of(x.op.doubles, self._machine.target.dtype)
        value = sources[self._numbers[x]]
        return value.borrow() if type(value) is Loaded else value.memory

    @uncollected()
    def _plan(self, tensors: Sequence[Tensor]) -> list[_Round]:
        rounds = []
        for some in self._divided(tensors):
            leaves = [x for x in topological(some) if isinstance(x.op, Source | Constant)]
            plan = Plan([(x, x.order) for x in some], leaves, self._machine, self._launches)
            rounds.append(_Round(some, leaves, plan))
        return rounds

    def _divided(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Each round frees its plain weights for the next. The largest go first, while the least else is in memory."""
        by_weights: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for x in tensors:
            by_weights[tuple(self._needs[x])].append(x)
        some: list[Tensor] = []
        count = 0
        for alike in sorted(by_weights.values(), key=_count, reverse=True):
            some, count = some + alike, count + _count(alike)
            if count >= _ROUND:
                yield some
                some, count = [], 0
        if some:
            yield some


def _count(tensors: Sequence[Tensor]) -> int:
    return sum(x.count for x in tensors)
