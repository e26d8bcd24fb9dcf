"""Gradients of a graph, as more graph."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from caffelite.ir.ops.assembly import superpose
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Tensor, topological


def gradients(ys: Sequence[Tensor], dys: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each x, given those of the ys; None where no y depends on it smoothly."""
    order, reached = topological(ys), set(xs)
    for node in order:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)

    totals: dict[Tensor, Tensor] = {}

    def add(x: Tensor, dx: Tensor | None) -> None:
        if dx is not None and x in reached:
            totals[x] = superpose(totals[x], dx) if x in totals else dx

    for y, dy in zip(ys, dys, strict=True):
        add(y, dy)
    for node in reversed(order):
        if node in totals and node.inputs:
            for x, dx in zip(node.inputs, node.op.gradient(node, totals[node], *node.inputs), strict=True):
                add(x, dx)
    return [totals.get(x) for x in xs]


@record
class StatedGradient(Op):
    """The first input, with a gradient that goes by `rule` straight to the other inputs."""

    rule: Callable[[Tensor, Tensor], Sequence[Tensor | None]]
    interned: ClassVar[bool] = False  # the table of tensors must not keep the rule's layer alive

    @property
    def value_if_empty(self) -> None:
        return None

    def decompose(self, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        return None, *self.rule(y, dy)
