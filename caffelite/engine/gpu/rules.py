"""Each lowered op as tensor operations. A rule looks at a node once, and gives the function that computes it."""

from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from math import inf
from typing import Any

import torch
from torch.nn import functional

from caffelite.engine.gpu.lowering import ceil_mode
from caffelite.engine.gpu.primitives import (
    BatchNorm,
    BatchNormGradients,
    Biased,
    ChannelsLast,
    ConvolutionGradients,
    Download,
    ForEach,
    Part,
    RectifierGradient,
)
from caffelite.engine.gpu.settings import tensor_cores, without_atomics
from caffelite.engine.gpu.values import Arriving, Place, laid_out, upload
from caffelite.ir.dtypes import BF16, F16, F32, F64
from caffelite.ir.ops.assembly import Assemble, Ranges, Slice, Slide
from caffelite.ir.ops.callbacks import Callback, evaluate
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, WeightGradient
from caffelite.ir.ops.leaves import Constant, Literal, Noise
from caffelite.ir.ops.narrowing import Narrow
from caffelite.ir.ops.normalization import Softmax
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.ops.pooling import MaxPoolGradient, Pool, Unpool
from caffelite.ir.ops.reductions import LARGEST, Reduce
from caffelite.ir.ops.rows import Gather, ScatterAdd
from caffelite.ir.ops.views import Broadcast, Reshape, Transpose
from caffelite.ir.tensor import Op, Tensor, channels_last
from caffelite.ir.window import Window
from caffelite.kernels import noise

Function = Callable[..., Any]
"""It gives a tensor, unless its op says otherwise."""
aten = torch.ops.aten

TORCH_DTYPES = {F64: torch.float64, F32: torch.float32, BF16: torch.bfloat16, F16: torch.float16}

FUNCTIONS: dict[str, Function] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "negate": torch.neg,
    "absolute": torch.abs,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "maximum": lambda a, b: torch.where(a < b, b, a),  # torch.maximum would keep a NaN in b too
    "minimum": lambda a, b: torch.where(b < a, b, a),
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "truncate": torch.trunc,
    "binade": lambda x: torch.where(x == 0, 0, x / (2 * torch.frexp(x).mantissa)),
    "less": torch.lt,
    "at_most": torch.le,
    "equal": torch.eq,
    "where": lambda condition, yes, no: torch.where(condition.bool(), yes, no),
}
_WITH_A_NUMBER = {"maximum": torch.clamp_min, "minimum": torch.clamp_max, "power": torch.pow}
_FOR_EACH: dict[str, Function] = {
    "add": torch._foreach_add,
    "subtract": torch._foreach_sub,
    "multiply": torch._foreach_mul,
    "divide": torch._foreach_div,
    "reciprocal": torch._foreach_reciprocal,
    "sqrt": torch._foreach_sqrt,
    "maximum": torch._foreach_clamp_min,
}


@singledispatch
def rule(op: Op, y: Tensor, place: Place) -> Function:
    raise NotImplementedError(f"{type(op).__name__} has no rule for the GPU")


@rule.register
def _literal(op: Literal, y: Tensor, place: Place) -> Function:
    """By way of a double, since `full` refuses a number that is to round to infinity."""
    return lambda: torch.full((), op.value, dtype=torch.float64, device=place.device).to(place.floats).expand(op.shape)


@rule.register
def _constant(op: Constant, y: Tensor, place: Place) -> Function:
    return lambda: upload(torch.from_numpy(op.doubles.copy()).to(place.floats), place.device)


@rule.register
def _callback(op: Callback, y: Tensor, place: Place) -> Function:
    """The only step that waits for the device."""
    return lambda *xs: torch.from_numpy(evaluate(op.function, [x.cpu().numpy() for x in xs], op.count)).to(*place)


@rule.register
def _noise(op: Noise, y: Tensor, place: Place) -> Function:
    mix: Function = noise.mix  # it only uses operators, which tensors have too

    def uniform(seed: torch.Tensor) -> torch.Tensor:
        first, second = mix(seed.long())
        positions = torch.arange(y.count, device=place.device).reshape([y.shape[axis] for axis in op.numbering])
        positions = positions.permute(tuple(map(op.numbering.index, range(y.ndim))))
        return (mix(mix(positions + first) ^ second) >> 8).to(place.floats) * 2.0**-24

    return uniform


@rule.register
def _pointwise(op: Pointwise, y: Tensor, place: Place) -> Function:
    last = y.inputs[-1].op
    if op.function == "copy":
        return lambda x: x.to(place.floats)
    if op.function in _WITH_A_NUMBER and isinstance(last, Literal) and y.inputs[0].shape == y.shape:
        function, number = _WITH_A_NUMBER[op.function], last.value
        return lambda x, _: function(x, number)
    return FUNCTIONS[op.function]


@rule.register
def _narrow(op: Narrow, y: Tensor, place: Place) -> Function:
    if limits := op.dtype.limits:
        return lambda x: x.nan_to_num(limits[0]).clamp_(*limits).round_()
    return lambda x: x.to(TORCH_DTYPES[op.dtype])


def _without_nan(x: torch.Tensor, kind: str = "max") -> torch.Tensor:
    """As in Caffe, a NaN is never an extreme, and the search starts from the largest finite float."""
    return x.nan_to_num(-LARGEST, inf, -LARGEST) if kind == "max" else x.nan_to_num(LARGEST, LARGEST, -inf)


@rule.register
def _reduce(op: Reduce, y: Tensor, place: Place) -> Function:
    if op.kind == "sum":
        return lambda x: x.sum(op.axes, keepdim=True)
    extreme = torch.amax if op.kind == "max" else torch.amin
    return lambda x: extreme(_without_nan(x, op.kind), op.axes, keepdim=True)


@rule.register
def _softmax(op: Softmax, y: Tensor, place: Place) -> Function:
    return lambda x: torch.softmax(x, op.axis)


def _rows(indices: torch.Tensor, count: int) -> torch.Tensor:
    return indices.reshape(-1).nan_to_num(0).clamp_(0, 2.0**32).long().clamp_(max=count - 1)


@rule.register
def _gather(op: Gather, y: Tensor, place: Place) -> Function:
    return lambda table, indices: table.index_select(0, _rows(indices, len(table)))


@rule.register
def _scatter_add(op: ScatterAdd, y: Tensor, place: Place) -> Function:
    @without_atomics()  # which CUDA would use for many indices into few rows
    def scatter_add(x: torch.Tensor, indices: torch.Tensor) -> Any:
        return aten.embedding_dense_backward(x, _rows(indices, op.rows), op.rows, -1, False)

    return scatter_add


@rule.register
def _reshape(op: Reshape, y: Tensor, place: Place) -> Function:
    return lambda x: x.reshape(op.shape)


@rule.register
def _transpose(op: Transpose, y: Tensor, place: Place) -> Function:
    return lambda x: x.permute(op.axes)


@rule.register
def _broadcast(op: Broadcast, y: Tensor, place: Place) -> Function:
    return lambda x: x.expand(op.shape)


@rule.register
def _channels_last(op: ChannelsLast, y: Tensor, place: Place) -> Function:
    return partial(laid_out, order=y.order)


def _ascending(ranges: Ranges) -> tuple[tuple[slice, ...], list[int]]:
    """PyTorch has no negative strides: these are the slices that go forwards, and the axes to flip."""
    slices = tuple(slice(min(r.start, r.last), max(r.start, r.last) + 1, abs(r.step)) for r in ranges)
    return slices, [axis for axis, r in enumerate(ranges) if r.step < 0]


@rule.register
def _slice(op: Slice, y: Tensor, place: Place) -> Function:
    index, flips = _ascending(op.ranges)
    return lambda x: x[index].flip(flips) if flips else x[index]


@rule.register
def _assemble(op: Assemble, y: Tensor, place: Place) -> Function:
    places, order, dtype = list(map(_ascending, op.places)), y.order, TORCH_DTYPES.get(y.dtype, place.floats)

    def assemble(*parts: torch.Tensor) -> torch.Tensor:
        whole = torch.empty_permuted(op.shape, order, dtype=dtype, device=place.device)
        for (index, flips), part in zip(places, parts, strict=True):
            whole[index] = part.flip(flips) if flips else part
        return whole

    return assemble


@rule.register
def _slide(op: Slide, y: Tensor, place: Place) -> Function:
    def slide(x: torch.Tensor) -> torch.Tensor:
        for axis, (window, outputs) in enumerate(zip(op.windows, op.outputs, strict=True), op.axis):
            x = x.unfold(axis, window.extent, window.stride).narrow(axis, 0, outputs)[..., :: window.dilation]
        return x

    return slide


def _settings(windows: Sequence[Window]) -> tuple[list[int], ...]:
    """Sizes, strides, pads and dilations, which is the order that PyTorch takes them in."""
    return tuple([getattr(window, field) for window in windows] for field in ("size", "stride", "pad", "dilation"))


@rule.register
def _pool(op: Pool, y: Tensor, place: Place) -> Function:
    settings, ceil = _settings(op.windows), ceil_mode(op.windows, y.inputs[0].shape[2:], op.space)
    if op.average:
        return lambda x: functional.avg_pool2d(x, *settings[:3], ceil, divisor_override=1)
    return lambda x: functional.max_pool2d(_without_nan(x), *settings, ceil)


@rule.register
def _max_pool_gradient(op: MaxPoolGradient, y: Tensor, place: Place) -> Function:
    settings = *_settings(op.pool.windows), ceil_mode(op.pool.windows, y.shape[2:], op.pool.space)

    def gradient(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        _, winners = aten.max_pool2d_with_indices(_without_nan(x), *settings)
        return aten.max_pool2d_with_indices_backward(dy, x, *settings, winners)

    return gradient


@rule.register
def _unpool(op: Unpool, y: Tensor, place: Place) -> Function:
    settings = *_settings(op.windows)[:3], False, True, 1
    like = partial(torch.empty_permuted, y.shape, y.order, dtype=place.floats, device=place.device)
    return lambda dy: aten.avg_pool2d_backward(dy, like(), *settings)


def _convolution_settings(windows: Sequence[Window], groups: int) -> tuple[Any, ...]:
    """What follows the bias in PyTorch's calls for a convolution that is not transposed, and for its gradients."""
    return *_settings(windows)[1:], False, [0] * len(windows), groups


def _product(multiply: Function, y: Tensor, place: Place) -> Function:
    """16-bit operands are widened, since PyTorch would round their product, and even partial sums, to their type."""
    if y.inputs[0].dtype not in (BF16, F16):
        return multiply
    return tensor_cores()(lambda x, weights: multiply(x.to(place.floats), weights.to(place.floats)))


@rule.register
def _convolution(op: Convolution, y: Tensor, place: Place) -> Function:
    if not op.windows:
        return _product(functional.linear, y, place)
    settings = _convolution_settings(op.windows, op.groups)
    return _product(lambda x, weights: torch.convolution(x, weights, None, *settings), y, place)


@rule.register
def _transposed(op: TransposedConvolution, y: Tensor, place: Place) -> Function:
    if not op.windows:
        return _product(torch.mm, y, place)
    sizes = zip(op.windows, op.space, y.inputs[0].shape[2:], strict=True)
    unreached = [size + 2 * window.pad - window.reach(count) for window, size, count in sizes]
    settings = *_settings(op.windows)[1:], True, unreached, op.groups
    return _product(lambda x, weights: torch.convolution(x, weights, None, *settings), y, place)


@rule.register
def _weight_gradient(op: WeightGradient, y: Tensor, place: Place) -> Function:
    if not op.windows:
        return lambda x, dy: torch.mm(dy.T, x)
    # Only its shape counts, but PyTorch would copy one that does not lie as x does.
    like = partial(torch.empty_permuted, y.shape, channels_last(y.ndim), dtype=place.floats, device=place.device)
    settings = *_convolution_settings(op.windows, op.groups), (False, True, False)
    return lambda x, dy: aten.convolution_backward(dy, x, like(), None, *settings)[1]


@rule.register
def _biased(op: Biased, y: Tensor, place: Place) -> Function:
    windows, groups = op.convolution.windows, op.convolution.groups
    if not windows:
        return lambda x, weights, bias: functional.linear(x, weights, bias.reshape(-1))
    settings = _convolution_settings(windows, groups)
    return lambda x, weights, bias: torch.convolution(x, weights, bias.reshape(-1), *settings)


@rule.register
def _convolution_gradients(op: ConvolutionGradients, y: Tensor, place: Place) -> Function:
    windows, groups = op.convolution.windows, op.convolution.groups
    settings = *_convolution_settings(windows, groups), (True, True, False)
    return lambda dy, x, weights: aten.convolution_backward(dy, x, weights, None, *settings)


@rule.register
def _rectifier_gradient(op: RectifierGradient, y: Tensor, place: Place) -> Function:
    """Not `threshold_backward`, which takes a NaN for positive."""
    return lambda dy, y: aten.leaky_relu_backward(dy, y, 0, True)


def _vectors(tensors: Sequence[torch.Tensor], count: int) -> list[torch.Tensor | None]:
    """Flat, and with None for those that are missing."""
    return [*(x.reshape(-1).contiguous() for x in tensors), *[None] * (count - len(tensors))]


@rule.register
def _batch_norm(op: BatchNorm, y: Tensor, place: Place) -> Function:
    return lambda x, *weights: aten.native_batch_norm(x, *_vectors(weights, 4), True, 0, op.eps)


@rule.register
def _batch_norm_gradients(op: BatchNormGradients, y: Tensor, place: Place) -> Function:
    def gradients(dy: torch.Tensor, x: torch.Tensor, *by_channel: torch.Tensor) -> Any:
        mean, scale, weights = _vectors(by_channel, 3)
        wanted = True, weights is not None, weights is not None
        return aten.native_batch_norm_backward(dy, x, weights, None, None, mean, scale, True, op.eps, wanted)

    return gradients


@rule.register
def _for_each(op: ForEach, y: Tensor, place: Place) -> Function:
    function, count, last = _FOR_EACH[op.function], op.count, y.inputs[-1].op
    if op.function in ("sqrt", "reciprocal"):
        return lambda *xs: function(xs[:count])
    if not op.shared:
        return lambda *xs: function(xs[:count], xs[count:])
    if op.function in ("subtract", "maximum"):  # these take no tensor for a scalar
        assert isinstance(last, Literal)
        return lambda *xs: function(xs[:count], last.value)
    if op.function == "add":  # without `alpha` the scalar is taken for a number, and the host waits to read it
        return lambda *xs: function(xs[:count], xs[count], alpha=1)
    return lambda *xs: function(xs[:count], xs[count])


@rule.register
def _part(op: Part, y: Tensor, place: Place) -> Function:
    return lambda results: results[op.number].reshape(op.shape)


@rule.register
def _download(op: Download, y: Tensor, place: Place) -> Function:
    return Arriving
