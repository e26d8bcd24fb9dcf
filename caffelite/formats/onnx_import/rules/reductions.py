"""Reducing axes, and the functions that are made of that."""

from collections.abc import Sequence
from math import prod

import numpy as np

from caffelite.engine import Shape
from caffelite.formats.onnx_import.builder import Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node

_OPERATIONS = {"ReduceSum": "SUM", "ReduceMean": "MEAN", "ReduceL1": "ASUM", "ReduceSumSquare": "SUMSQ"}
_POOLS = {"ReduceMean": "AVE", "ReduceMax": "MAX"}


def _axes(node: Node) -> list[int]:
    axes = sorted({axis % node.x.rank for axis in node.integers(1, "axes")})
    return axes if axes or node.get("noop_with_empty_axes") else list(range(node.x.rank))


def reduce_axes(net: Builder, op: str, x: Bottom, shape: Shape, axes: Sequence[int], result: Shape) -> Bottom:
    """What the operator `op` makes of x, which has `shape`, in the shape of `result`."""
    if op == "ReduceMin":
        return net.power(reduce_axes(net, "ReduceMax", net.power(x, scale=-1), shape, axes, result), scale=-1)
    if op == "ReduceL2":
        return net.power(reduce_axes(net, "ReduceSumSquare", x, shape, axes, result), power=0.5)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    kept, gone = tuple(shape[axis] for axis in others), tuple(shape[axis] for axis in axes)
    if op == "ReduceMax" or (op in _POOLS and others == [0, 1]):
        x = net.permute(x, [*others, *axes])
        if len(kept) != 2 or len(gone) != 2:
            image = (prod(kept[:1]), prod(kept[1:]), prod(gone), 1)
            x, kept = net.reshape(x, kept + gone, image), image[:2]
        y = net.add("Pooling", x, pooling_param={"pool": _POOLS[op], "global_pooling": True})
        return net.reshape(y, (*kept, 1, 1), result)
    settings = {"operation": unless(_OPERATIONS[op], "SUM"), "axis": len(kept)}
    return net.reshape(net.add("Reduction", net.permute(x, [*others, *axes]), reduction_param=settings), kept, result)


@rule(*_OPERATIONS, "ReduceMax", "ReduceMin", "ReduceL2")
def reduction(net: Builder, node: Node) -> Bottom:
    if not (axes := _axes(node)):
        return node.x
    return reduce_axes(net, node.op, node.x, node.x.shape, axes, node.y.shape)


def _spread(net: Builder, op: str, x: Bottom, shape: Shape, axis: int) -> Bottom:
    """The reduction along an axis, repeated along it."""
    kept = (*shape[:axis], 1, *shape[axis + 1 :])
    return net.expand(reduce_axes(net, op, x, shape, [axis], kept), kept, shape)


@rule("LogSoftmax")
def log_softmax(net: Builder, node: Node) -> Bottom:
    """Not the Log of a Softmax, which is infinite for an unlikely class."""
    shape, axis, minus = node.x.shape, node.axis(-1), {"coeff": [1, -1]}
    shifted = net.add("Eltwise", node.x, _spread(net, "ReduceMax", node.x, shape, axis), eltwise_param=minus)
    total = _spread(net, "ReduceSum", net.add("Exp", shifted), shape, axis)
    return net.add("Eltwise", shifted, net.add("Log", total), eltwise_param=minus)


@rule("LpNormalization")
def unit_length(net: Builder, node: Node) -> Bottom:
    length = _spread(net, f"ReduceL{node.get('p', 2)}", node.x, node.x.shape, node.axis(-1))
    inverse = net.power(length, shift=float(np.finfo(np.float32).tiny), power=-1)  # so that zeros stay zeros
    return net.add("Eltwise", node.x, inverse, eltwise_param={"operation": "PROD"})


@rule("ArgMax", "ArgMin")
def arg_max(net: Builder, node: Node) -> Bottom:
    """Caffe gives a tie to the last index. For the first, it looks at the axis backwards."""
    axis, shape = node.axis(), node.x.shape
    x = net.power(node.x, scale=1 if node.op == "ArgMax" else -1)
    y: Bottom
    if node.get("select_last_index"):
        y = net.add("ArgMax", x, argmax_param={"axis": axis})
    else:
        y = net.add("ArgMax", net.add("Flip", x, flip_param={"axis": [axis]}), argmax_param={"axis": axis})
        y = net.power(y, scale=-1, shift=shape[axis] - 1)
    return net.reshape(y, (*shape[:axis], 1, *shape[axis + 1 :]), node.y.shape)
