"""Rewrites that span more than one node's inputs: joining Slices, and undoing detours through channels-last."""

from itertools import pairwise

import numpy as np

from caffelite.formats.onnx_import.builder import with_rank
from caffelite.formats.onnx_import.graph import Graph, Node, Value
from caffelite.formats.onnx_import.rules.shaping import ranges

_TO_LAST = [0, 2, 3, 1]
_TO_FIRST = [0, 3, 1, 2]
_ELEMENTWISE = "Add", "Sub", "Mul", "Div", "Gelu", "Relu", "LeakyRelu", "Swish", "HardSwish", "Mish", "Sigmoid"


def join_slices(graph: Graph) -> None:
    """Slices of one value that do not overlap become one Split, as `chunk` was before it was traced."""
    groups: dict[tuple[Value, int], list[tuple[range, Node]]] = {}
    for node in graph.nodes:
        if node.op == "Slice" and all(x.is_constant for x in node.inputs[1:]) and len(taken := ranges(node)) == 1:
            ((axis, part),) = taken.items()
            if part.step == 1:
                groups.setdefault((node.x, axis), []).append((part, node))
    for (x, axis), slices in groups.items():
        points = sorted({0, x.shape[axis], *(end for part, _ in slices for end in (part.start, part.stop))})
        wanted = {part: node.y for part, node in slices}
        parts = [range(start, stop) for start, stop in pairwise(points)]
        if not 1 < len(slices) == len(wanted.keys() & parts):
            continue
        first, *others = (node for _, node in slices)
        first.become("Split", x, axis=axis)
        first.outputs = [
            wanted.get(part) or Value(f"{x.name}/{part.start}", (*x.shape[:axis], len(part), *x.shape[axis + 1 :]))
            for part in parts
        ]
        for value in first.outputs:
            value.node = first
        graph.nodes = [node for node in graph.nodes if node not in others]


def keep_channels_first(graph: Graph) -> None:
    """Move each Transpose to channels-last past the nodes that can do without it, until it meets the one back.

    So ConvNeXt's linear layers become 1 x 1 convolutions, and its blocks need no Permute.
    """
    nodes = []
    for node in graph.nodes:
        if node.op == "Transpose" and node.get("perm") == _TO_FIRST and (x := _before_transpose(node.x)):
            node.become("Identity", x)
        elif moved := _channels_first(node):
            nodes.append(moved)
            node.become("Transpose", moved.y, perm=_TO_LAST)
        nodes.append(node)
    graph.nodes = nodes
    graph.prune()


def _before_transpose(x: Value) -> Value | None:
    return x.node.x if x.node and x.node.op == "Transpose" and x.node.get("perm") == _TO_LAST else None


def _channels_first(node: Node) -> Node | None:
    """The same computation on the inputs as they were before their Transpose, if there is one."""
    sources = {x: _before_transpose(x) for x in node.inputs if not x.is_constant}
    if node.y.rank != 4 or len(node.outputs) > 1 or not all(sources.values()):
        return None
    op, attributes, inputs = node.op, node.attributes, [sources.get(x) or x for x in node.inputs]
    if op in _ELEMENTWISE:
        inputs = [_transposed(x) if x.is_constant else x for x in inputs]
    elif list(sources) != [node.x]:
        return None
    elif op == "LayerNormalization" and node.axis(-1) == 3:
        attributes = attributes | {"axis": 1, "num_axes": 1}
    elif op in ("MatMul", "Gemm") and inputs[1].rank == 2:
        op, inputs[1] = "Conv", Value.of(inputs[1].constant().T[..., np.newaxis, np.newaxis], inputs[1].name)
    else:
        return None
    y = Value(f"{node.y.name}/nchw", tuple(node.y.shape[axis] for axis in _TO_FIRST), node.y.element_type)
    y.node = Node(op, inputs, [y], attributes, node.source)
    return y.node


def _transposed(x: Value) -> Value:
    return Value.of(x.constant().reshape(with_rank(x.shape, 4)).transpose(_TO_FIRST), x.name)
