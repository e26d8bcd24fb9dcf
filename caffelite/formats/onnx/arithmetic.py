"""The engine's Sizes as ONNX's arithmetic on shapes."""

from collections.abc import Sequence

from onnx import TensorProto

from caffelite.engine import Tensor, full
from caffelite.formats.onnx.operator import Sizes, integers, length, node, ops
from caffelite.ir.expressions import Operation
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.sizes import Size, hint, is_symbolic, same, settled

_OPERATORS = {
    Operation.ADD: "Add",
    Operation.SUBTRACT: "Sub",
    Operation.MULTIPLY: "Mul",
    Operation.SMALLER: "Min",
    Operation.LARGER: "Max",
}


def operand(x: Tensor, known: Sequence[Tensor]) -> Tensor:
    """x as an operator's input. A leaf that depends on Sizes is computed from the shapes of `known` tensors."""
    if isinstance(x.op, Literal) and any(map(is_symbolic, x.shape)):
        return node("Expand", x.shape, full((), x.op.value), operand(integers(x.shape), known))
    if not isinstance(x.op, Sizes):
        return x
    first, *others = (_computed(size, known) for size in x.op.sizes)
    return ops.Concat(first, *others, axis=0) if others else first if x.shape else ops.Squeeze(first)


def _computed(size: int, known: Sequence[Tensor]) -> Tensor:
    """The size at run time, as a list of one integer."""
    size = settled(size)
    if not isinstance(size, Size):
        return integers([size])
    axes = [(x, axis) for x in known if not x.learned for axis, n in enumerate(x.shape) if is_symbolic(n)]
    for x, axis in sorted(axes, key=lambda place: hint(place[0].shape[place[1]])):  # the size, or its least multiple
        factor = hint(x.shape[axis]) // (size.hint or 1)
        if same(size * factor, x.shape[axis]):
            return length(x, axis) if factor == 1 else ops.Div(length(x, axis), [factor])
    a, b = (_computed(part, known) for part in size.operands)
    if size.operation is Operation.BELOW:
        return ops.Cast(ops.Less(a, b), to=TensorProto.INT64)
    if size.operation is Operation.DIVIDE:  # Div rounds towards zero, but Mod has the divisor's sign
        return ops.Div(ops.Sub(a, ops.Mod(a, b)), b)
    return node(_OPERATORS[size.operation], (), a, b)
