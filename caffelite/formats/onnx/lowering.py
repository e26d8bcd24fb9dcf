"""From each of the engine's ops to ONNX's operators. An op without a rule here is decomposed."""

from functools import singledispatch
from math import prod

import numpy as np
from onnx import TensorProto

from caffelite.engine import ChannelNorm, Convolution, Pool, Softmax, TransposedConvolution, full, log, where
from caffelite.errors import DefinitionError
from caffelite.formats.onnx.operator import END, Operator, integers, node, ops, whole
from caffelite.formats.onnx.windows import convolution, pooling
from caffelite.ir.ops.assembly import Assemble, Range, Slice, Slide
from caffelite.ir.ops.leaves import Literal, Source
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.ops.rows import Gather, ScatterAdd
from caffelite.ir.ops.views import Broadcast, Reshape, Transpose
from caffelite.ir.tensor import Op, Tensor, rewrite

_FUNCTIONS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negate": "Neg", "absolute": "Abs",
    "maximum": "Max", "minimum": "Min", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "sigmoid": "Sigmoid", "power": "Pow",
}  # fmt: skip
_COMPARISONS = {"less": "Less", "at_most": "LessOrEqual", "equal": "Equal"}
_FOLDS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}


def lower(op: Op, *inputs: Tensor) -> Tensor:
    """The op's result in operators, from inputs that are lowered already. What is learned stays the engine's."""
    y = op(*inputs)
    if y.learned or isinstance(y.op, Operator | Source):
        return y
    return rewrite([simpler(y)], {x: x for x in inputs}, lower)[0]


def simpler(y: Tensor) -> Tensor:
    """The same value, a step nearer to operators."""
    result = translate(y.op, *y.inputs)
    if result is None:
        result = y.op.decompose(*y.inputs)
    if result is None:
        raise DefinitionError(f"ONNX has no equivalent of its {type(y.op).__name__} op")
    return result


@singledispatch
def translate(op: Op, *inputs: Tensor) -> Tensor | None:
    """The same value from operators and simpler ops, or None if there is no rule for it."""
    return None


translate.register(Convolution, convolution)
translate.register(TransposedConvolution, convolution)
translate.register(Pool, pooling)


@translate.register(Pointwise)
def _pointwise(op: Pointwise, *inputs: Tensor) -> Tensor | None:
    shape = op.result_shape(*inputs)
    match op.function, *inputs:
        case "fma", Tensor() as a, Tensor() as b, Tensor() as c:
            return a * b + c
        case "copy", Tensor() as x:
            return x
        case "truncate", Tensor() as x:
            return where(x < 0, node("Ceil", shape, x), node("Floor", shape, x))
        case "binade", Tensor() as x:  # the nearest power of two, or the one before it
            power = node("Pow", shape, full((), 2), node("Round", shape, log(abs(x)) / float(np.log(2))))
            return where(power > abs(x), power / 2, power)
        case "where", Tensor() as condition, Tensor() as yes, Tensor() as no:
            return node("Where", shape, node("Cast", condition.shape, condition, to=TensorProto.BOOL), yes, no)
    if op.function in _COMPARISONS:
        return node("Cast", shape, node(_COMPARISONS[op.function], shape, *inputs), to=TensorProto.FLOAT)
    return node(_FUNCTIONS[op.function], shape, *inputs) if op.function in _FUNCTIONS else None


@translate.register(Reduce)
def _reduce(op: Reduce, x: Tensor) -> Tensor:
    return node(_FOLDS[op.fold], op.result_shape(x), x, integers(op.axes))


@translate.register(Softmax)
def _softmax(op: Softmax, x: Tensor) -> Tensor:
    return node("Softmax", x.shape, x, axis=op.axis)


@translate.register(ChannelNorm)
def _channel_norm(op: ChannelNorm, x: Tensor) -> Tensor | None:
    if min(op.alpha, op.beta) <= 0:  # ONNX Runtime refuses these
        return None
    return node("LRN", x.shape, x, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k))


@translate.register(Gather)
def _gather(op: Gather, table: Tensor, rows: Tensor) -> Tensor:
    return node("Gather", op.result_shape(table, rows), table, _row_numbers(rows, table.shape[0]))


@translate.register(ScatterAdd)
def _scatter_add(op: ScatterAdd, x: Tensor, rows: Tensor) -> Tensor:
    shape, places = op.result_shape(x, rows), ops.Unsqueeze(_row_numbers(rows, op.rows), [1])
    return node("ScatterND", shape, ops.Expand(0.0, shape), places, x, reduction="add")


def _row_numbers(rows: Tensor, count: int) -> Tensor:
    return ops.Max(ops.Min(whole(rows.reshape(rows.count)), [count - 1]), 0)


@translate.register(Reshape)
def _reshape(op: Reshape, x: Tensor) -> Tensor:
    if len(op.shape) == 2 and op.shape[:1] == x.shape[:1]:
        return node("Flatten", op.shape, x, axis=1)
    return node("Reshape", op.shape, x, integers(op.shape), allowzero=int(0 in op.shape))


@translate.register(Transpose)
def _transpose(op: Transpose, x: Tensor) -> Tensor:
    return node("Transpose", op.result_shape(x), x, perm=op.axes)


@translate.register(Broadcast)
def _broadcast(op: Broadcast, x: Tensor) -> Tensor:
    return node("Expand", op.shape, x, integers(op.shape))


def _range(taken: Range) -> range:
    return range(taken.start, taken.last + (1 if taken.step > 0 else -1), taken.step)


@translate.register(Slice)
def _slice(op: Slice, x: Tensor) -> Tensor:
    # A range that runs down to 0 stops at -1, which ONNX would count from the end.
    cuts = [
        (taken.start, END if taken.stop >= size else taken.stop if taken.stop >= 0 else -END, axis, taken.step)
        for axis, (taken, size) in enumerate(zip(map(_range, op.ranges), x.shape, strict=True))
        if taken != range(size)
    ]
    return node("Slice", op.result_shape(x), x, *map(integers, zip(*cuts, strict=True)))


@translate.register(Slide)
def _slide(op: Slide, x: Tensor) -> Tensor:
    for axis, (window, outputs) in enumerate(zip(op.windows, op.outputs, strict=True), op.axis):
        cells = np.add.outer(np.arange(outputs) * window.stride, np.arange(window.size) * window.dilation)
        x = node("Gather", (*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]), x, integers(cells), axis=axis)
        x = x.transpose(*range(axis + 1), *range(axis + 2, x.ndim), axis + 1)
    return x


@translate.register(Assemble)
def _assemble(op: Assemble, *parts: Tensor) -> Tensor:
    places = [tuple(map(_range, place)) for place in op.places]
    cut = {axis for place in places for axis, taken in enumerate(place) if taken != range(op.shape[axis])}
    dense = all(taken.step == 1 for place in places for taken in place)
    fills = {x.op.value for x in parts if isinstance(x.op, Literal)}
    contents = [(place, x) for place, x in zip(places, parts, strict=True) if not isinstance(x.op, Literal)]
    if dense and len(fills) == len(contents) == 1:
        ((place, x),) = contents
        pads = [taken.start for taken in place] + [n - taken.stop for n, taken in zip(op.shape, place, strict=True)]
        return node("Pad", op.shape, x, integers(pads), full((), fills.pop()))
    if dense and len(cut) == 1:
        axis = cut.pop()
        in_order = sorted(zip(places, parts, strict=True), key=lambda part: part[0][axis].start)
        return node("Concat", op.shape, *(x for _, x in in_order), axis=axis)

    # Any other arrangement: lay the parts end to end, and look each element up.
    indices, start = np.empty(op.shape, np.int64), 0
    for place, x in zip(places, parts, strict=True):
        indices[np.ix_(*place)] = np.arange(start, start + x.count).reshape(x.shape)
        start += x.count
    elements = node("Concat", (prod(op.shape),), *(x.reshape(x.count) for x in parts), axis=0)
    return node("Gather", op.shape, elements, integers(indices))
