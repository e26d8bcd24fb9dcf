"""Guessing from the graph what share of a tensor's elements are not zero.

The guess only decides whether a product looks for zeros. Each of its tasks then goes by those that it finds.
"""

from caffelite.engine.cpu.primitives import Copy, Stencil
from caffelite.ir.ops.assembly import Assemble
from caffelite.ir.ops.leaves import Literal, full
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.sizes import hint
from caffelite.ir.tensor import Tensor

_RECTIFIED = 0.5
_RECTIFIED_SUM = 0.6  # a residual branch is added to what has been rectified before
_FARTHEST = 6


def density(x: Tensor, reach: int = _FARTHEST) -> float:
    """It looks back through at most `reach` ops for a rectifier."""
    if not reach:
        return 1
    match x.op:
        case Pointwise(function="maximum") if x.inputs[1] is full((), 0):
            return _RECTIFIED_SUM if x.inputs[0].op == Pointwise("add") else _RECTIFIED
        case Pointwise(function="minimum") | Copy() | ViewOp():
            return density(x.inputs[0], reach - 1)
        case Pointwise(function="where") if x.inputs[2] is full((), 0):  # a rectifier's gradient, or Dropout
            return _RECTIFIED * density(x.inputs[1], reach - 1)
        case Stencil(kind="max"):
            return (1 + density(x.inputs[0], reach - 1)) / 2
        case Assemble():
            return sum(hint(part.count) * density(part, reach - 1) for part in x.inputs) / hint(x.count)
        case Literal(value=0):
            return 0
        case _:
            return 1
