"""Rewriting a graph in the ops that a back end has."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Generic, TypeVar

from caffelite.ir.ops.leaves import full
from caffelite.ir.sizes import same
from caffelite.ir.tensor import Op, Tensor, rewrite

C = TypeVar("C")

Rules = Mapping[type[Op], Callable[..., Tensor]]
"""For a class of ops, `rule(lowering, op, *inputs)` gives the op's result from inputs that are lowered already."""


class Lowering(Generic[C]):
    """An op goes by the rule for its class or its nearest base. One without a rule is decomposed, or else stays.

    No rule meets an empty tensor. `context` is whatever the back end's rules need to know.
    """

    def __init__(self, rules: Rules, context: C) -> None:
        self._rules, self.context = rules, context

    def __call__(self, op: Op, *inputs: Tensor) -> Tensor:
        if inputs and op.value_if_empty is not None:
            shape = op.result_shape(*inputs)
            if any(map(same, (*shape, *[x.count for x in inputs]), repeat(0))):
                return full(shape, op.value_if_empty)
        for kind in type(op).__mro__:
            if kind in self._rules:
                return self._rules[kind](self, op, *inputs)
        return self.decomposed(op, *inputs)

    def decomposed(self, op: Op, *inputs: Tensor) -> Tensor:
        simpler = op.decompose(*inputs)
        return op(*inputs) if simpler is None else self.behind(simpler, inputs)

    def behind(self, y: Tensor, lowered: Sequence[Tensor]) -> Tensor:
        """Lower y, which is made from these tensors."""
        return rewrite([y], {x: x for x in lowered}, self)[0]
