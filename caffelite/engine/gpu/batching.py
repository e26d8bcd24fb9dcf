"""Doing like arithmetic on many tensors in one call.

An update, whatever its rule, and BatchNorm's running sums are the same few ops on hundreds of tensors. Nothing else in
the pass waits for them, so they are put off to its end, where each op takes all of its tensors at once. Only exactly
rounded functions take part, so it changes no bit, and each plan may do it in its own way.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from caffelite.engine.gpu.primitives import ForEach, Part
from caffelite.ir.dtypes import FLOAT
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.ops.pointwise import FUNCTIONS, Pointwise
from caffelite.ir.ops.views import Reshape
from caffelite.ir.tensor import Tensor, topological


class _Kind(NamedTuple):
    """What the nodes of one call have in common."""

    function: str
    scalar: Tensor | None


def batched(results: Sequence[Tensor], given: Container[Tensor]) -> list[Tensor]:
    """The same results. What is `given` is computed already."""
    replacements: dict[Tensor, Tensor] = {}

    def replaced(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [replacements.get(x, x) for x in tensors]

    for level in _levels(_postponed(topological(results, stop=given))):
        alike: defaultdict[_Kind | None, list[Tensor]] = defaultdict(list)
        for node in level:
            alike[_kind(node)].append(node)
        for kind, nodes in alike.items():
            if kind is None or len(nodes) == 1:
                replacements |= {node: node.op(*replaced(node.inputs)) for node in nodes}
                continue
            operands = [[x for x in node.inputs if x is not kind.scalar] for node in nodes]
            inputs = [x for column in zip(*operands, strict=True) for x in column]
            inputs += [] if kind.scalar is None else [kind.scalar]
            call = ForEach(kind.function, len(nodes), kind.scalar is not None)(*replaced(inputs))
            replacements |= {node: Part.of(call, number, node) for number, node in enumerate(nodes)}
    return replaced(results)


def _kind(node: Tensor) -> _Kind | None:
    """None if PyTorch has no such call, or would loop over the tensors by itself."""
    if type(node.op) is not Pointwise or any(map(_is_not_a_float, node.inputs)):
        return None
    function, (first, last) = node.op.function, (node.inputs[0], node.inputs[-1])
    if first.shape == last.shape and function in ("add", "subtract", "multiply", "divide", "sqrt"):
        return _Kind(function, None)
    if function in ("add", "multiply") and not (first.ndim and last.ndim):
        return _Kind(function, last if first.ndim else first)
    if function == "divide" and not last.ndim:
        return _Kind(function, last)
    if function == "divide" and not first.ndim and isinstance(first.op, Literal) and first.op.value == 1:
        return _Kind("reciprocal", first)
    if function in ("subtract", "maximum") and first.ndim and not last.ndim and isinstance(last.op, Literal):
        return _Kind(function, last)
    return None


def _is_not_a_float(x: Tensor) -> bool:
    return x.dtype != FLOAT or (isinstance(x.op, Pointwise) and FUNCTIONS[x.op.function].compares)


def _postponed(nodes: Sequence[Tensor]) -> list[Tensor]:
    """The arithmetic and reshapes on which nothing of another sort depends, inputs first."""
    awaited: set[Tensor] = set()
    found = []
    for node in reversed(nodes):
        if node not in awaited and (isinstance(node.op, Reshape) or _kind(node)):
            found.append(node)
        else:
            awaited.update(node.inputs)
    return found[::-1]


def _levels(nodes: Sequence[Tensor]) -> Collection[list[Tensor]]:
    """The nodes in groups, each of which needs only earlier ones. Each is as late as can be, so that ends line up."""
    height: defaultdict[Tensor, int] = defaultdict(int)
    levels: defaultdict[int, list[Tensor]] = defaultdict(list)
    for node in reversed(nodes):
        levels[height[node]].append(node)
        for x in node.inputs:
            height[x] = max(height[x], height[node] + 1)
    return [levels[number] for number in sorted(levels, reverse=True)]
