"""From each of the engine's ops to ONNX's operators. An op without a rule here is decomposed."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeVar

import numpy as np
from onnx import TensorProto

from caffelite.engine import ChannelNorm, Convolution, Pool, Softmax, TransposedConvolution, full, log, where
from caffelite.errors import DefinitionError
from caffelite.formats.onnx.arithmetic import operand
from caffelite.formats.onnx.operator import END, Operator, Sizes, floats, integers, node, ops, shaped, whole
from caffelite.formats.onnx.quantization import Rounded, quantize_dequantize
from caffelite.formats.onnx.windows import convolution, pooling
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.assembly import Assemble, Range, Slice, Slide, is_whole
from caffelite.ir.ops.leaves import Literal, Noise, Ramp, Source
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.ops.rows import Gather, ScatterAdd
from caffelite.ir.ops.views import Broadcast, Reshape, Transpose
from caffelite.ir.sizes import hint, identity, is_symbolic, same
from caffelite.ir.tensor import Op, Tensor

T = TypeVar("T", bound=Callable[..., Tensor | None])

_FUNCTIONS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negate": "Neg", "absolute": "Abs",
    "maximum": "Max", "minimum": "Min", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "sigmoid": "Sigmoid", "power": "Pow",
}  # fmt: skip
_COMPARISONS = {"less": "Less", "at_most": "LessOrEqual", "equal": "Equal"}
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
_RULES: dict[type[Op], Callable[..., Tensor]] = {
    Operator: lambda lowering, op, *inputs: op(*[operand(x, lowering.context) for x in inputs])
}


class ToOperators(Lowering[Sequence[Tensor]]):
    """What is learned, and the same at every size, stays the engine's: it becomes a constant of the model."""

    def __init__(self, known: Sequence[Tensor]) -> None:
        """The model computes sizes from the shapes of the `known` tensors, which are lowered already."""
        super().__init__(_RULES, known)

    def __call__(self, op: Op, *inputs: Tensor) -> Tensor:
        y = op(*inputs)
        facts = y.op, *(x.shape for x in y.inputs)
        if isinstance(y.op, Source | Literal | Sizes) or (y.learned and identity(facts) is facts):
            return y
        return super().__call__(y.op, *y.inputs)

    def decomposed(self, op: Op, *inputs: Tensor) -> Tensor:
        if (simpler := op.decompose(*inputs)) is None:
            raise DefinitionError(f"ONNX has no equivalent of its {type(op).__name__} op")
        return self.behind(simpler, inputs)


def _rule(kind: type[Op]) -> Callable[[T], T]:
    """Register `translate(op, *inputs)`, which gives the same value from operators and simpler ops, or else None."""

    def register(translate: T) -> T:
        def lower(lowering: ToOperators, op: Op, *inputs: Tensor) -> Tensor:
            y = translate(op, *inputs)
            return lowering.decomposed(op, *inputs) if y is None else lowering.behind(y, inputs)

        _RULES[kind] = lower
        return translate

    return register


_rule(Convolution)(convolution)
_rule(TransposedConvolution)(convolution)
_rule(Pool)(pooling)
_rule(Rounded)(quantize_dequantize)


@_rule(Noise)
def _noise(op: Noise, *seeds: Tensor) -> Tensor:
    raise DefinitionError("it draws random numbers, for which ONNX has no equivalent")


@_rule(Ramp)
def _ramp(op: Ramp) -> Tensor:
    if not op.shape:
        return floats(integers(op.start))
    count = prod(op.shape)
    return shaped(floats(ops.Range(op.start, op.start + count, 1)), count).reshape(*op.shape)


@_rule(Pointwise)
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


@_rule(Reduce)
def _reduce(op: Reduce, x: Tensor) -> Tensor:
    return node(_REDUCTIONS[op.kind], op.result_shape(x), x, integers(op.axes))


@_rule(Softmax)
def _softmax(op: Softmax, x: Tensor) -> Tensor:
    return node("Softmax", x.shape, x, axis=op.axis)


@_rule(ChannelNorm)
def _channel_norm(op: ChannelNorm, x: Tensor) -> Tensor | None:
    if min(op.alpha, op.beta) <= 0:  # ONNX Runtime refuses these
        return None
    return node("LRN", x.shape, x, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k))


@_rule(Gather)
def _gather(op: Gather, table: Tensor, rows: Tensor) -> Tensor:
    return node("Gather", op.result_shape(table, rows), table, _row_numbers(rows, table.shape[0]))


@_rule(ScatterAdd)
def _scatter_add(op: ScatterAdd, x: Tensor, rows: Tensor) -> Tensor:
    shape, places = op.result_shape(x, rows), ops.Unsqueeze(_row_numbers(rows, op.rows), [1])
    return node("ScatterND", shape, ops.Expand(0.0, shape), places, x, reduction="add")


def _row_numbers(rows: Tensor, count: int) -> Tensor:
    return ops.Max(ops.Min(whole(rows.reshape(rows.count)), [count - 1]), 0)


@_rule(Reshape)
def _reshape(op: Reshape, x: Tensor) -> Tensor:
    kept = [axis < x.ndim and same(size, x.shape[axis]) for axis, size in enumerate(op.shape)]
    if len(op.shape) == 2 and kept[0]:
        return node("Flatten", op.shape, x, axis=1)
    # To ONNX, 0 is a length that stays and -1 is what is left.
    shape = [0 if stays and is_symbolic(size) else size for size, stays in zip(op.shape, kept, strict=True)]
    if sum(map(is_symbolic, shape)) == 1:
        shape = [-1 if is_symbolic(size) else size for size in shape]
    return node("Reshape", op.shape, x, integers(shape))


@_rule(Transpose)
def _transpose(op: Transpose, x: Tensor) -> Tensor:
    return node("Transpose", op.result_shape(x), x, perm=op.axes)


@_rule(Broadcast)
def _broadcast(op: Broadcast, x: Tensor) -> Tensor:
    return node("Expand", op.shape, x, integers(op.shape))


@_rule(Slice)
def _slice(op: Slice, x: Tensor) -> Tensor:
    cuts = [
        (taken.start, _stop(taken, size), axis, taken.step)
        for axis, (taken, size) in enumerate(zip(op.ranges, x.shape, strict=True))
        if not is_whole((taken,), (size,))
    ]
    return node("Slice", op.result_shape(x), x, *map(integers, zip(*cuts, strict=True)))


def _stop(taken: Range, size: int) -> int:
    """ONNX counts a negative stop from the end of the axis, which often spares the model any arithmetic."""
    if taken.step < 0:
        return -END if same(taken.last, 0) else taken.last - 1 - size
    stop = taken.last + 1
    from_end = stop - size
    if same(from_end, 0):
        return END
    return from_end if is_symbolic(stop) and not is_symbolic(from_end) else stop


@_rule(Slide)
def _slide(op: Slide, x: Tensor) -> Tensor:
    for axis, (window, outputs) in enumerate(zip(op.windows, op.outputs, strict=True), op.axis):
        cells = np.add.outer(np.arange(int(outputs)) * window.stride, np.arange(window.size) * window.dilation)
        x = node("Gather", (*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :]), x, integers(cells), axis=axis)
        x = x.transpose(*range(axis + 1), *range(axis + 2, x.ndim), axis + 1)
    return x


@_rule(Assemble)
def _assemble(op: Assemble, *parts: Tensor) -> Tensor:
    places = op.places
    cut = {axis for place in places for axis, r in enumerate(place) if not is_whole((r,), (op.shape[axis],))}
    dense = all(taken.step == 1 for place in places for taken in place)
    fills = {x.op.value for x in parts if isinstance(x.op, Literal)}
    contents = [(place, x) for place, x in zip(places, parts, strict=True) if not isinstance(x.op, Literal)]
    if dense and len(fills) == len(contents) == 1:
        ((place, x),) = contents
        pads = [taken.start for taken in place] + [n - r.last - 1 for n, r in zip(op.shape, place, strict=True)]
        return node("Pad", op.shape, x, integers(pads), full((), fills.pop()))
    if dense and len(cut) == 1:
        axis = cut.pop()
        in_order = sorted(zip(places, parts, strict=True), key=lambda part: hint(part[0][axis].start))
        return node("Concat", op.shape, *(x for _, x in in_order), axis=axis)

    # Any other arrangement: lay the parts end to end, and look each element up.
    indices, start = np.empty(op.shape, np.int64), 0
    for place, x in zip(places, parts, strict=True):
        cells = np.ix_(*[taken.start + taken.step * np.arange(int(taken.length)) for taken in place])
        indices[cells] = np.arange(start, start + x.count).reshape(x.shape)
        start += x.count
    elements = node("Concat", (prod(op.shape),), *(x.reshape(x.count) for x in parts), axis=0)
    return node("Gather", op.shape, elements, integers(indices))
