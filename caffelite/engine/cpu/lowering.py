"""From the ops that layers use to those that this back end has kernels for."""

from functools import singledispatch

import numpy as np

from caffelite.engine.cpu import convolution
from caffelite.engine.cpu.packing import pixelwise
from caffelite.engine.cpu.primitives import Copy, MaxUnpool, Neighbours
from caffelite.engine.cpu.rows import indexed
from caffelite.engine.cpu.transposed import convolve_transposed
from caffelite.engine.cpu.weight_gradient import weight_gradient
from caffelite.engine.ops.convolution import Convolution, TransposedConvolution, WeightGradient
from caffelite.engine.ops.leaves import Literal, constant
from caffelite.engine.ops.narrowing import Steps
from caffelite.engine.ops.normalization import NearbySum, Softmax
from caffelite.engine.ops.pointwise import Pointwise
from caffelite.engine.ops.pooling import MaxPoolGradient, Pool, Unpool
from caffelite.engine.ops.reductions import Reduce
from caffelite.engine.ops.rows import Gather, ScatterAdd
from caffelite.engine.ops.views import Broadcast
from caffelite.engine.tensor import Op, Tensor, rewrite
from caffelite.jit import current_target
from caffelite.kernels.reductions import LARGEST

_LONG_REDUCTION = 1024
_WORTH_A_STEP = 4096


@singledispatch
def lower(op: Op, *inputs: Tensor) -> Tensor:
    """The op's result, from inputs that are lowered already."""
    return _decomposed(op, *inputs)


def _decomposed(op: Op, *inputs: Tensor) -> Tensor:
    simpler = op.decompose(*inputs)
    return op(*inputs) if simpler is None else rewrite([simpler], {x: x for x in inputs}, lower)[0]


lower.register(Convolution, convolution.convolve)
lower.register(TransposedConvolution, convolve_transposed)
lower.register(WeightGradient, weight_gradient)
lower.register(Gather, indexed)
lower.register(ScatterAdd, indexed)


@lower.register(Pool)
def _pool(op: Pool, x: Tensor) -> Tensor:
    if isinstance(x.op, Steps):
        return _pool(op, x.inputs[0]) * x.inputs[1]
    if not convolution.fits_stencil(x, op.windows) or (op.space == (1, 1) and not current_target().any_size):
        return _decomposed(op, x)
    y = convolution.over_channels(op.fold, x, op.windows, op.space)
    return y * op.shares(x.shape[2:]) if op.average else y


@lower.register(MaxPoolGradient)
def _max_pool_gradient(op: MaxPoolGradient, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    if not convolution.fits_stencil(x, op.pool.windows):
        return _in_pixels(op, x, y, dy)
    down, across = op.pool.windows
    return MaxUnpool((down, across))(pixelwise(x), constant(np.full(x.shape[1], -LARGEST)), pixelwise(dy))


@lower.register(Unpool)
def _in_pixels(op: Op, *inputs: Tensor) -> Tensor:
    """Decomposed with vectors along the channels, since windows would otherwise be gathered."""
    return _decomposed(op, *map(pixelwise, inputs))


@lower.register(Pointwise)
def _pointwise(op: Pointwise, *inputs: Tensor) -> Tensor:
    """Transposing an operand that lies the other way is several times quicker than gathering from it."""
    y = op(*inputs)
    crossed = {x for x in inputs if x.count == y.count >= _WORTH_A_STEP and x.order != y.order}
    crossed = {x for x in crossed if not isinstance(x.op, Literal | Broadcast) and _innermost(x) != _innermost(y)}
    return op(*[Copy(y.order)(x) if x in crossed else x for x in inputs]) if crossed else y


def _innermost(x: Tensor) -> list[int]:
    return [axis for axis in x.order if x.shape[axis] > 1][-1:]


@lower.register(Softmax)
def _softmax(op: Softmax, x: Tensor) -> Tensor:
    """A few classes side by side would fill a fraction of a vector. Each is then given a plane of its own."""
    target = current_target()
    if x.ndim > 2 and _innermost(x) == [op.axis] and x.shape[op.axis] <= target.lanes // 4 and not target.any_size:
        x = Copy((op.axis, *(axis for axis in x.order if axis != op.axis)))(x)
    return _decomposed(op, x)


@lower.register(NearbySum)
def _nearby_sum(op: NearbySum, x: Tensor) -> Tensor:
    if op.size // 2 > current_target().lanes or not x.count:
        return _decomposed(op, x)
    return Neighbours(op.size // 2, op.squared)(pixelwise(x))


@lower.register(Reduce)
def _reduce(op: Reduce, x: Tensor) -> Tensor:
    """A long reduction leaves its outermost axis for last. That gives threads their tasks, and rounds less."""
    axes = [axis for axis in x.order if axis in op.axes]
    if len(axes) > 1 and x.count >= _LONG_REDUCTION * op(x).count:
        x = Reduce(op.fold, tuple(sorted(axes[1:])))(x)
        return Reduce(op.fold, (axes[0],), op.order)(x)
    return op(x)
