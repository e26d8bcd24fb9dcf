"""From a model to a net, or to one error that lists all that stands in the way."""

from collections.abc import Mapping, Sequence

import onnx

from caffelite.engine import Shape
from caffelite.formats.onnx_import import rules  # noqa: F401  (it fills RULES)
from caffelite.formats.onnx_import.builder import RULES, Builder
from caffelite.formats.onnx_import.graph import Graph, UnsupportedError, Value, folded
from caffelite.formats.onnx_import.names import WEIGHTED
from caffelite.formats.onnx_import.patterns import fuse
from caffelite.formats.onnx_import.reading import modernised
from caffelite.formats.onnx_import.rearranging import join_slices, keep_channels_first
from caffelite.proto.caffe_pb2 import NetParameter

_FOLDED = "Shape", "Size", "ConstantOfShape", "Range", "CastLike", "Identity", "Erf", "Floor", "Ceil", "Mod"
"""These have no rule, but mostly vanish once shapes are known. After a node of unknown shape they are not blamed."""


def translate(model: onnx.ModelProto, shapes: Mapping[str, Shape], name: str) -> NetParameter:
    graph = folded(modernised(model), shapes)
    fuse(graph)
    keep_channels_first(graph)
    join_slices(graph)
    builder, failures = Builder(graph, name), []
    for node in graph.nodes:
        try:
            builder.translate(node)
        except UnsupportedError as error:
            failures.append((node.source, str(error)))
    for source, reason in graph.unresolved:
        if reason or source.op_type not in {*RULES, *_FOLDED}:
            failures.append((source, reason or "no layer does this"))
    if failures:
        raise UnsupportedError(_listed(failures) + _advice(graph, [source for source, _ in failures]))
    return builder.finish()


def _advice(graph: Graph, failed: Sequence[onnx.NodeProto]) -> str:
    """Name the last layers with weights that no failure precedes, unless such a layer also follows one."""
    lost = {name for source in failed for name in source.output}
    ends: dict[Value, set[str]] = {}
    for node in graph.nodes:
        has_weights = node.op in WEIGHTED
        if lost.intersection(value.name for value in (*node.inputs, node.y)):
            if has_weights:
                return ""
            lost.update(value.name for value in node.outputs)
        before = {name for x in node.inputs for name in ends.get(x, ())}
        ends |= dict.fromkeys(node.outputs, {node.y.name} if has_weights else before)
    last = {name for x in (*graph.outputs.values(), *graph.stranded) for name in ends.get(x, ())}
    names = [node.y.name for node in graph.nodes if node.y.name in last and node.y.name in node.source.output]
    if not names or any(source.op_type in WEIGHTED for source, _ in graph.unresolved):
        return ""
    return f"\nTo import what comes before them, give -outputs {','.join(names)}"


def _listed(failures: Sequence[tuple[onnx.NodeProto, str]]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for source, reason in failures:
        groups.setdefault((source.op_type, reason), []).append(f"'{source.name or ', '.join(source.output)}'")
    lines = [f"  {op} {', '.join(names)}: {reason}" for (op, reason), names in groups.items()]
    return "\n".join([f"{len(failures)} of its nodes cannot be imported:", *lines])
