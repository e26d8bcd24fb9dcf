"""From the ops that layers use to those that `rules` has, in the cases that PyTorch takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from caffelite.engine.gpu.primitives import ChannelsLast
from caffelite.ir.autodiff import gradients
from caffelite.ir.dtypes import BF16, F16, FLOAT
from caffelite.ir.lowering import Lowering, Rules
from caffelite.ir.ops.assembly import Assemble, pad
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, WeightGradient, transposed_in_type_of_input
from caffelite.ir.ops.leaves import Placeholder, full
from caffelite.ir.ops.narrowing import Narrow, in_type_of_input
from caffelite.ir.ops.normalization import ByBatch, Softmax
from caffelite.ir.ops.pointwise import FUNCTIONS, Pointwise, apply
from caffelite.ir.ops.pooling import MaxPoolGradient, Pool, Unpool
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.tensor import Op, Shape, Tensor
from caffelite.ir.window import Window

Lower = Lowering[None]


def _number(x: Tensor) -> Tensor:
    """A comparison gives booleans, which only `where` takes as they are."""
    return apply("copy", x) if isinstance(x.op, Pointwise) and FUNCTIONS[x.op.function].compares else x


def _float(x: Tensor) -> Tensor:
    """Only products take 16-bit operands. Integers are held in floats all along."""
    return apply("copy", x) if x.dtype in (BF16, F16) else _number(x)


def _in_floats(lower: Lower, op: Op, *inputs: Tensor) -> Tensor:
    return lower.decomposed(op, *map(_float, inputs))


def _rearrangement(lower: Lower, op: Op, *inputs: Tensor) -> Tensor:
    return op(*map(_number, inputs))


def _pointwise(lower: Lower, op: Pointwise, first: Tensor, *others: Tensor) -> Tensor:
    as_it_is = op.function in ("where", "copy") or (isinstance(op, Narrow) and not op.dtype.limits)
    return op(first if as_it_is else _float(first), *map(_float, others))


def _by_batch(lower: Lower, op: ByBatch, *inputs: Tensor) -> Tensor:
    """What stays becomes PyTorch's batch norm in `fusing`. That needs channels of several values, and an epsilon."""
    x = inputs[0]
    suits = x.ndim > 1 and x.count > x.shape[1] and op.eps > 0
    return op(*map(_float, inputs)) if suits else _in_floats(lower, op, *inputs)


def _outputs(windows: Sequence[Window], sizes: Shape, *, ceil: bool = False) -> Shape:
    """PyTorch's number of windows. It pads both sides alike, and no window starts in the padding behind."""
    counts = []
    for w, size in zip(windows, sizes, strict=True):
        count = (size + 2 * w.pad - w.extent + ceil * (w.stride - 1)) // w.stride + 1
        counts.append(count - (ceil and (count - 1) * w.stride >= size + w.pad))
    return tuple(counts)


def ceil_mode(windows: Sequence[Window], sizes: Shape, outputs: Shape) -> bool | None:
    """The setting with which PyTorch's 2-D pooling has these outputs, if there is one."""
    if len(windows) != 2 or 0 in sizes or any(w.dilation > 1 or not 0 <= 2 * w.pad <= w.size for w in windows):
        return None
    return next((ceil for ceil in (False, True) if _outputs(windows, sizes, ceil=ceil) == outputs), None)


def _pool(lower: Lower, op: Pool, x: Tensor) -> Tensor:
    """From here on, an average pooling stands for the sums of its windows."""
    if op.space == (1, 1) or ceil_mode(op.windows, x.shape[2:], op.space) is None:
        return lower.decomposed(op, x)
    return op(_float(x)) * op.shares(x.shape[2:]) if op.average else op(_float(x))


def _max_pool_gradient(lower: Lower, op: MaxPoolGradient, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    if ceil_mode(op.pool.windows, x.shape[2:], op.pool.space) is None:
        return lower.decomposed(op, x, y, dy)
    return op(_float(x), _float(dy))


def _unpool(lower: Lower, op: Unpool, values: Tensor, *winners: Tensor) -> Tensor:
    """The padding is cut off afterwards: CUDA's kernel forgets it in channels last (pytorch/pytorch issue 188344)."""
    if winners or ceil_mode(op.windows, op.space, values.shape[2:]) is None:
        return lower.decomposed(op, values, *winners)
    reaches = tuple(w.reach(outputs) for w, outputs in zip(op.windows, values.shape[2:], strict=True))
    padded = Unpool(tuple(w._replace(pad=0) for w in op.windows), reaches)(_float(values))
    return lower.behind(pad(padded, 2, [-w.pad for w in op.windows], op.space), [padded])


def _simpler(op: Convolution, x: Tensor, weights: Tensor) -> Tensor | None:
    """The same from convolutions that are nearer to PyTorch's, or None if this is one of those."""
    if not op.windows and op.groups > 1:
        y = Convolution((Window(1),), (1,), op.groups)(x.reshape(*x.shape, 1), weights.reshape(*weights.shape, 1))
        return y.reshape(*y.shape[:2])
    deep = len(op.windows) > 3
    if _outputs(op.windows, x.shape[2:]) != op.space or any(w.pad < 0 or (deep and w.pad) for w in op.windows):
        reaches = [w.reach(outputs) for w, outputs in zip(op.windows, op.space, strict=True)]
        padded = pad(x, 2, [w.pad for w in op.windows], reaches)
        return replace(op, windows=tuple(w._replace(pad=0) for w in op.windows))(padded, weights)
    return _tap_by_tap(op, x, weights) if deep else None


def _tap_by_tap(op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    """For each tap along the first spatial axis, that axis joins the batch."""
    window, outputs, swap = op.windows[0], op.space[0], (0, 2, 1, *range(3, x.ndim))
    fewer, terms = Convolution(op.windows[1:], op.space[1:], op.groups), []
    for tap in range(window.size):
        cells = x[:, :, tap * window.dilation :: window.stride].along(2, 0, outputs).transpose(*swap)
        kernel = weights.along(2, tap, tap + 1).reshape(*weights.shape[:2], *weights.shape[3:])
        terms.append(fewer(cells.reshape(x.shape[0] * outputs, *cells.shape[2:]), kernel))
    total = sum(terms[1:], terms[0])
    return total.reshape(x.shape[0], outputs, *total.shape[1:]).transpose(*swap)


def _product(op: Op, x: Tensor, weights: Tensor) -> Tensor:
    return op(ChannelsLast()(_number(x)), ChannelsLast()(_float(weights) if x.dtype == FLOAT else _number(weights)))


def _adjoint(lower: Lower, y: Tensor, dy: Tensor, unknown: Tensor, known: Tensor) -> Tensor:
    """So the gradients of an awkward convolution need no cases of their own."""
    (gradient,) = gradients([y], [dy], [unknown])
    return full(unknown.shape, 0) if gradient is None else lower.behind(gradient, [dy, known])


def _convolution(lower: Lower, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    return in_type_of_input(partial(_convolve, lower, op), x, weights)


def _convolve(lower: Lower, op: Convolution, x: Tensor, weights: Tensor) -> Tensor:
    simpler = _simpler(op, x, weights)
    return _product(op, x, weights) if simpler is None else lower.behind(simpler, [x, weights])


def _transposed(lower: Lower, op: TransposedConvolution, dy: Tensor, weights: Tensor) -> Tensor:
    x = Placeholder(op.result_shape(dy, weights), 0)()

    def product(dy: Tensor, weights: Tensor) -> Tensor:
        simpler = _simpler(Convolution(op.windows, dy.shape[2:], op.groups), x, weights)
        return _product(op, dy, weights) if simpler is None else _adjoint(lower, simpler, dy, x, weights)

    return transposed_in_type_of_input(product, op.groups, dy, weights)


def _weight_gradient(lower: Lower, op: WeightGradient, x: Tensor, dy: Tensor) -> Tensor:
    weights = Placeholder(op.result_shape(x, dy), 0)()
    simpler = _simpler(Convolution(op.windows, dy.shape[2:], op.groups), x, weights)
    return _product(op, _float(x), dy) if simpler is None else _adjoint(lower, simpler, dy, weights, x)


RULES: Rules = {
    Op: _in_floats,
    ViewOp: _rearrangement,
    Assemble: _rearrangement,
    Pointwise: _pointwise,
    Softmax: lambda lower, op, x: op(_float(x)),
    ByBatch: _by_batch,
    Reduce: lambda lower, op, x: op(_float(x)) if op.axes else x,
    Pool: _pool,
    MaxPoolGradient: _max_pool_gradient,
    Unpool: _unpool,
    Convolution: _convolution,
    TransposedConvolution: _transposed,
    WeightGradient: _weight_gradient,
}
