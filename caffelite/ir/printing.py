"""Graphs and sizes as text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from caffelite.ir.expressions import Operation, Scope, needed_for
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.sizes import Size
from caffelite.ir.tensor import Tensor, topological

_SIGNS = {
    Operation.ADD: "{} + {}",
    Operation.SUBTRACT: "{} - {}",
    Operation.MULTIPLY: "{} * {}",
    Operation.DIVIDE: "{} // {}",
    Operation.SMALLER: "min({}, {})",
    Operation.LARGER: "max({}, {})",
    Operation.BELOW: "{} < {}",
}


def graph_lines(results: Sequence[Tensor], owners: Mapping[Tensor, str]) -> Iterator[str]:
    """A line for each node, with the layer that it belongs to. A number stands where it is used."""
    names: dict[Tensor, str] = {}
    for node in topological(results):
        if isinstance(node.op, Literal):
            names[node] = f"{node.op.value:g}"
            continue
        names[node] = f"%{len(names)}"
        inputs = "".join(f" {names[x]}" for x in node.inputs)
        owner = f"  # {owners[node]!r}" if node in owners else ""
        yield f"{names[node]} = {op_text(node.op)}{inputs} -> {op_text(node.shape)}{owner}"


def op_text(op: Any) -> str:
    """An op or a part of one, without the settings that are the defaults. Its shape is left to the tensor."""
    if type(op) is Size:
        return _size_text(op)
    if is_dataclass(op):
        settings = [(field.name, field.default) for field in fields(op) if field.repr]
    elif hasattr(op, "_fields"):
        settings = [(name, op._field_defaults.get(name, MISSING)) for name in op._fields]
    else:
        return f"({', '.join(map(op_text, op))})" if isinstance(op, tuple) else repr(op)
    texts = [(name, op_text(getattr(op, name)), repr(default)) for name, default in settings]
    shown = [f"{name}={text}" for name, text, default in texts if text != default and name not in ("shape", "space")]
    return f"{type(op).__name__}({', '.join(shown)})"


def size_lines(scope: Scope, shown: Sequence[int]) -> Iterator[str]:
    """How these sizes and the scope's guards follow from its variables. Each size shows its value at hand."""
    guards = {guard.number for guard in scope.guards}
    for size in needed_for([*shown, *scope.guards]):
        if size.operation is not Operation.VARIABLE:
            formula = _SIGNS[size.operation].format(*map(_size_text, size.operands))
            yield f"{_size_text(size)} := {formula}{'  # guard: not 0' if size.number in guards else ''}"


def _size_text(size: int) -> str:
    """A variable as s0=24, and any other Size as t7=12, with the value at hand."""
    if type(size) is not Size:
        return str(size)
    if size.operation is Operation.VARIABLE:
        return f"s{[id(variable) for variable in size.scope.variables].index(id(size))}={size.hint}"
    return f"t{size.number}={size.hint}"
