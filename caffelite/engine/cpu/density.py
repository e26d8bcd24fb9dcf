"""Guessing from the graph what share of a tensor's elements are not zero.

The guess only chooses an algorithm. It is never a measurement, which would make rounding depend on earlier inputs.
"""

from caffelite.engine.cpu.primitives import Copy, Stencil
from caffelite.engine.ops.leaves import full
from caffelite.engine.ops.pointwise import Pointwise
from caffelite.engine.ops.views import Assemble, ViewOp
from caffelite.engine.tensor import Tensor

_RECTIFIED = 0.5
_RECTIFIED_SUM = 0.7  # a residual branch is added to what has been rectified before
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
        case Stencil(fold="max"):
            return (1 + density(x.inputs[0], reach - 1)) / 2
        case Assemble():
            return sum(part.count * density(part, reach - 1) for part in x.inputs) / x.count
        case _:
            return 0 if x is full(x.shape, 0) else 1
