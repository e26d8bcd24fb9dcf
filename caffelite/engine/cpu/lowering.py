"""From the ops that layers use to those that this back end has kernels for."""

from math import prod
from operator import index

import numpy as np

from caffelite.engine.cpu.convolution import convolve, fits_stencil, over_channels, unrolled
from caffelite.engine.cpu.packing import pixelwise
from caffelite.engine.cpu.planning import Planning
from caffelite.engine.cpu.primitives import (
    Copy,
    Counting,
    Drawing,
    Indexed,
    LargeMaxUnpool,
    LargePool,
    MaxUnpool,
    Neighbours,
)
from caffelite.engine.cpu.transposed import convolve_transposed
from caffelite.engine.cpu.weight_gradient import weight_gradient
from caffelite.ir.lowering import Lowering, Rules
from caffelite.ir.ops.callbacks import Callback
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, WeightGradient
from caffelite.ir.ops.leaves import Literal, Noise, Ramp, constant
from caffelite.ir.ops.narrowing import Dequantize, widened
from caffelite.ir.ops.normalization import NearbySum, Softmax
from caffelite.ir.ops.pointwise import Affine, Pointwise, Reloaded
from caffelite.ir.ops.pooling import MaxPoolGradient, Pool, Unpool
from caffelite.ir.ops.reductions import LARGEST, Reduce
from caffelite.ir.ops.rows import Gather, ScatterAdd
from caffelite.ir.ops.views import Broadcast, ViewOp
from caffelite.ir.sizes import hint, is_symbolic, same
from caffelite.ir.tensor import Op, Order, Tensor, long_axes, plain
from caffelite.kernels.stencil import FEWEST_CHANNELS

_LONG_REDUCTION = 1024
_WORTH_A_STEP = 4096

Lower = Lowering[Planning]


def _pool(lower: Lower, op: Pool, x: Tensor) -> Tensor:
    if isinstance(x.op, Dequantize):
        return lower(op, x.inputs[0]) * x.inputs[1]
    if op.is_single or not _has_kernel(op, x):
        return lower.decomposed(op, x)
    y = over_channels(op.kind, x, op.windows, op.space) if _unrolls(op, x) else LargePool(op)(pixelwise(x))
    return y * lower.behind(op.shares(x.shape[2:]), []) if op.average else y


def _max_pool_gradient(lower: Lower, op: MaxPoolGradient, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    if not _has_kernel(op.pool, x):
        return _in_pixels(lower, op, x, y, dy)
    if op.pool.is_single or not _unrolls(op.pool, x):
        return LargeMaxUnpool(op.pool.windows)(pixelwise(x), pixelwise(dy))
    return MaxUnpool(unrolled(op.pool.windows))(pixelwise(x), constant(np.full(x.shape[1], -LARGEST)), pixelwise(dy))


def _has_kernel(op: Pool, x: Tensor) -> bool:
    """The kernels are for images with enough channels to put vectors along them."""
    return len(op.windows) == 2 and x.shape[1] >= FEWEST_CHANNELS and all(w.dilation == 1 for w in op.windows)


def _unrolls(op: Pool, x: Tensor) -> bool:
    """Either answer gives the same bits."""
    return not any(is_symbolic(number) for window in op.windows for number in window) and fits_stencil(x, op.windows)


def _in_pixels(lower: Lower, op: Op, *inputs: Tensor) -> Tensor:
    """Decomposed with vectors along the channels, since windows would otherwise be gathered."""
    return lower.decomposed(op, *map(pixelwise, inputs))


def _pointwise(lower: Lower, op: Pointwise, *inputs: Tensor) -> Tensor:
    """Transposing an operand that lies the other way is several times quicker than gathering from it."""
    y = op(*inputs)
    if hint(y.count) < _WORTH_A_STEP:
        return y
    crossed = {x for x in inputs if x.order != y.order and same(x.count, y.count)}
    crossed = {x for x in crossed if not isinstance(x.op, Literal | Broadcast) and _innermost(x) != _innermost(y)}
    return op(*[_in_order(x, y.order) if x in crossed else x for x in inputs]) if crossed else y


def _in_order(x: Tensor, order: Order) -> Tensor:
    """Noise is drawn in this order at once, and so is a mask that is made of nothing else. The rest is copied."""
    if isinstance(x.op, Drawing):
        return Drawing(x.op.noise, order)(*x.inputs)
    if type(x.op) is Pointwise and all(isinstance(operand.op, Drawing | Literal) for operand in x.inputs):
        return x.op(*[_in_order(z, order) if isinstance(z.op, Drawing) else z for z in x.inputs])
    return Copy(order)(x)


def _reloaded(lower: Lower, op: Reloaded, x: Tensor) -> Tensor:
    """Most tensors can stand for themselves, since later ops cannot tell them from a blob's."""
    if x.order == op(x).order and not x.learned and not isinstance(x.op, Affine | ViewOp):
        return x
    return _pointwise(lower, op, x)


def _innermost(x: Tensor) -> list[int]:
    return long_axes(x.order, x.shape)[-1:]


def _softmax(lower: Lower, op: Softmax, x: Tensor) -> Tensor:
    """A few classes side by side would fill a fraction of a vector. Each is then given a plane of its own."""
    if x.ndim > 2 and _innermost(x) == [op.axis] and x.shape[op.axis] <= lower.context.machine.lanes // 4:
        x = Copy((op.axis, *(axis for axis in x.order if axis != op.axis)))(x)
    return lower.decomposed(op, x)


def _nearby_sum(lower: Lower, op: NearbySum, x: Tensor) -> Tensor:
    if op.size // 2 > lower.context.machine.lanes:
        return lower.decomposed(op, x)
    return Neighbours(index(x.shape[1]), op.size // 2, op.squared)(pixelwise(x))


def _reduce(lower: Lower, op: Reduce, x: Tensor) -> Tensor:
    """A long reduction leaves its outermost axis for last. That gives threads their tasks, and rounds less.

    It changes the order of the terms, which decides a sum's rounding and the sign of an extreme of 0.
    So a sum is split at every size, and an extreme under a guard.
    """
    axes = [axis for axis in x.order if axis in op.axes]
    if len(axes) > 1 and (not op.short if op.kind == "sum" else prod(x.shape[a] for a in axes) >= _LONG_REDUCTION):
        x = Reduce(op.kind, tuple(sorted(axes[1:])))(x)
        return Reduce(op.kind, (axes[0],), op.order)(x)
    return op(x)


RULES: Rules = {
    Convolution: convolve,
    TransposedConvolution: convolve_transposed,
    WeightGradient: weight_gradient,
    Gather: lambda lower, op, x, indices: Indexed(op)(x, indices),
    ScatterAdd: lambda lower, op, x, indices: Indexed(op)(x, indices),
    Ramp: lambda lower, op: Counting(op)(),
    Noise: lambda lower, op, seed: Drawing(op, plain(len(op.shape)))(seed),
    Callback: lambda lower, op, *inputs: op(*[Copy(plain(x.ndim))(widened(x)) for x in inputs]),
    Pool: _pool,
    MaxPoolGradient: _max_pool_gradient,
    Unpool: _in_pixels,
    Pointwise: _pointwise,
    Reloaded: _reloaded,
    Softmax: _softmax,
    NearbySum: _nearby_sum,
    Reduce: _reduce,
}
