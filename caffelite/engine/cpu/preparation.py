"""What a plan needs that depends only on weights and constants: packed weights, folded coefficients and tables."""

import weakref
from collections.abc import Mapping, Sequence

from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.memory import Memory, Value
from caffelite.engine.ops.leaves import Constant, Source
from caffelite.engine.ops.reductions import Reduce
from caffelite.engine.recent import Recent
from caffelite.engine.tensor import Tensor, topological
from caffelite.garbage import uncollected
from caffelite.jit import Target

_LARGE = 1 << 20  # floats


class _Entry:
    """A tensor's latest value, with the serials of the weights that it was made from."""

    __slots__ = ("made",)

    def __init__(self) -> None:
        self.made: tuple[Value, list[int] | None] = _NOTHING, None


_NOTHING = Value(Memory.zeros(0))
_entries = {double: weakref.WeakKeyDictionary[Tensor, _Entry]() for double in (False, True)}
"""Tensors are interned, so plans for other shapes, replays and nets that share weights all find the same entries."""


class Preparation:
    def __init__(self, tensors: Sequence[Tensor], numbers: Mapping[Tensor, int], target: Target) -> None:
        """`numbers` says where each source is among a run's values."""
        self._tensors, self._numbers, self._target = tensors, numbers, target
        self._entries = [_entries[target.double].setdefault(x, _Entry()) for x in tensors]
        self._needs = [[numbers[x] for x in topological([tensor]) if x in numbers] for tensor in tensors]
        self._plans: Recent[tuple[Tensor, ...], tuple[Plan, list[Tensor]]] = Recent(4)

    def latest(self) -> list[Value]:
        return [entry.made[0] for entry in self._entries]

    def bring_up_to_date(self, sources: Sequence[Value]) -> list[Value]:
        """Each tensor's value for these sources. Only what their changes have outdated is computed."""
        serials = [[sources[number].serial for number in needs] for needs in self._needs]
        found = zip(self._tensors, [entry.made for entry in self._entries], serials, strict=True)
        values = {x: value for x, (value, then), now in found if then == now}
        del found
        values |= {x: Value(self._leaf(x, sources)) for x in self._tensors if not x.inputs and x not in values}
        if outdated := tuple(x for x in self._tensors if x not in values):
            first = all(
                _entries[self._target.double][x].made[1] is None for x in outdated
            )  # what changed once will likely change again
            for some in _rounds(outdated):
                plan, leaves = self._plans.find(some) or self._plans.keep(some, self._plan(some))
                inputs = [self._leaf(x, sources) for x in leaves]
                plan.bind(0, inputs)
                values |= zip(some, map(Value, plan.run(Workspace(), together=first)), strict=True)
        for x, entry, now in zip(self._tensors, self._entries, serials, strict=True):
            entry.made = values[x], now
        return [values[x] for x in self._tensors]

    def _leaf(self, x: Tensor, sources: Sequence[Value]) -> Memory:
        if isinstance(x.op, Constant):
            return Memory.of(x.op.doubles if self._target.double else x.op.array, self._target.double)
        return sources[self._numbers[x]].memory

    @uncollected()
    def _plan(self, tensors: Sequence[Tensor]) -> tuple[Plan, list[Tensor]]:
        leaves = [x for x in topological(tensors) if isinstance(x.op, Source | Constant)]
        return Plan([(x, x.order) for x in tensors], leaves, self._target), leaves


def _rounds(tensors: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    """Large sums go first, so that their temporaries are gone before the other results take their memory."""
    large = [x for x in tensors if x.count > _LARGE and any(isinstance(y.op, Reduce) for y in topological([x]))]
    return [some for some in (tuple(large), tuple(x for x in tensors if x not in large)) if some]
