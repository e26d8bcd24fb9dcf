"""From a model to a net, or to one error that lists all that stands in the way."""

from collections.abc import Mapping, Sequence

import onnx

from caffelite.engine import Shape
from caffelite.formats.onnx_import import rules  # noqa: F401  (it fills RULES)
from caffelite.formats.onnx_import.builder import RULES, Builder
from caffelite.formats.onnx_import.graph import UnsupportedError, folded
from caffelite.formats.onnx_import.patterns import fuse
from caffelite.formats.onnx_import.reading import modernised
from caffelite.proto.caffe_pb2 import NetParameter

_FOLDED = "Shape", "Size", "ConstantOfShape", "Range", "CastLike", "Erf", "Floor", "Ceil", "Mod"
"""These have no rule, but mostly vanish once shapes are known. After a node of unknown shape they are not blamed."""


def translate(model: onnx.ModelProto, shapes: Mapping[str, Shape], name: str) -> NetParameter:
    graph = folded(modernised(model), shapes)
    fuse(graph)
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
        raise UnsupportedError(_listed(failures))
    return builder.finish()


def _listed(failures: Sequence[tuple[onnx.NodeProto, str]]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for source, reason in failures:
        groups.setdefault((source.op_type, reason), []).append(f"'{source.name or ', '.join(source.output)}'")
    lines = [f"  {op} {', '.join(names)}: {reason}" for (op, reason), names in groups.items()]
    return "\n".join([f"{len(failures)} of its nodes cannot be imported:", *lines])
