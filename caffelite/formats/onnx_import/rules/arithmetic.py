"""Arithmetic and comparisons, with NumPy's broadcasting."""

import re
from math import inf, prod
from typing import Any

import numpy as np
import onnx

from caffelite.engine import Shape
from caffelite.formats.onnx_import.builder import FROZEN, Bottom, Builder, rule, unless, with_rank
from caffelite.formats.onnx_import.graph import Node, UnsupportedError, Value

_LEARNED = re.compile(r"weight|bias|gamma|beta|scale")
"""ONNX does not tell a parameter from a buffer, such as a mean or a grid. A constant with such a name is trained."""
_LARGEST = float(np.finfo(np.float32).max)


def _operands(net: Builder, node: Node) -> tuple[Bottom, Value, bool]:
    """The larger variable in the result's shape, the other operand, and whether that is not their order."""
    a, b = node.inputs
    is_swapped = a.is_constant or (not b.is_constant and (prod(b.shape), b.rank) > (prod(a.shape), a.rank))
    x, other = (b, a) if is_swapped else (a, b)
    return net.expand(x, x.shape, node.y.shape), other, is_swapped


def _span(shape: Shape, *, with_batch: bool = False) -> range:
    """The axes from the first that is longer than 1 to the last."""
    long = [axis for axis, size in enumerate(shape) if size != 1 or (with_batch and axis == 0)]
    return range(long[0], long[-1] + 1) if long else range(0)


def _with_constant(net: Builder, kind: str, x: Bottom, shape: Shape, operand: Value) -> Bottom:
    """A Scale or a Bias layer that holds the operand, or a Power for a plain number."""
    is_learned = _LEARNED.search(operand.name.rpartition(".")[2]) is not None
    if operand.scalar is not None and not is_learned:
        return net.power(x, **{"scale" if kind == "Scale" else "shift": operand.scalar})
    axes = _span(own := with_rank(operand.shape, len(shape)))
    values = operand.constant().reshape([own[axis] for axis in axes])
    settings = {"axis": unless(axes.start, 1), "num_axes": unless(len(axes), 1)}
    return net.add(
        kind,
        x,
        blobs=[np.broadcast_to(values, [shape[axis] for axis in axes])],
        param=[] if is_learned and values.shape == shape[axes.start : axes.stop] else [FROZEN],
        **{f"{kind.lower()}_param": settings},
    )


def _with_variable(net: Builder, kind: str, x: Bottom, shape: Shape, operand: Bottom, own: Shape) -> Bottom:
    """A Scale or a Bias layer with two bottoms if the operand lacks only outer axes, and otherwise an Eltwise."""
    padded = with_rank(own, len(shape))
    axes = _span(padded, with_batch=len(own) == len(shape) and own[:1] == shape[:1])
    part = shape[axes.start : axes.stop]
    if own != shape and padded[axes.start : axes.stop] == part:
        block: dict[str, Any] = {f"{kind.lower()}_param": {"axis": axes.start}}
        return net.add(kind, x, net.reshape(operand, own, part), **block)
    operation = "PROD" if kind == "Scale" else None
    return net.add("Eltwise", x, net.expand(operand, own, shape), eltwise_param={"operation": operation})


def multiply(net: Builder, x: Bottom, shape: Shape, factor: Value) -> Bottom:
    if factor.is_constant:
        return _with_constant(net, "Scale", x, shape, factor)
    return _with_variable(net, "Scale", x, shape, factor, factor.shape)


def add(net: Builder, x: Bottom, shape: Shape, term: Value) -> Bottom:
    if term.is_constant:
        return _with_constant(net, "Bias", x, shape, term)
    return _with_variable(net, "Bias", x, shape, term, term.shape)


def clip(net: Builder, x: Bottom, low: float, high: float) -> Bottom:
    low, high = max(min(low, high), -_LARGEST), min(high, _LARGEST)
    if low == 0 and high in (6, _LARGEST):
        return net.add("ReLU6" if high == 6 else "ReLU", x)
    return net.add("Clip", x, clip_param={"min": low, "max": high})


@rule("Add")
def added(net: Builder, node: Node) -> Bottom:
    x, term, _ = _operands(net, node)
    return add(net, x, node.y.shape, term)


@rule("Mul", "And")
def multiplied(net: Builder, node: Node) -> Bottom:
    x, factor, _ = _operands(net, node)
    return multiply(net, x, node.y.shape, factor)


@rule("Sub")
def subtracted(net: Builder, node: Node) -> Bottom:
    (x, other, is_swapped), shape = _operands(net, node), node.y.shape
    if not other.is_constant and other.shape == shape:
        return net.add("Eltwise", x, other, eltwise_param={"coeff": [-1, 1] if is_swapped else [1, -1]})
    if is_swapped and other.scalar is not None:
        return net.power(x, scale=-1, shift=other.scalar)
    if is_swapped:
        return add(net, net.power(x, scale=-1), shape, other)
    if other.is_constant:
        return add(net, x, shape, Value.of(-other.constant().astype(np.float32), other.name))
    return _with_variable(net, "Bias", x, shape, net.power(other, scale=-1), other.shape)


@rule("Div")
def divided(net: Builder, node: Node) -> Bottom:
    if onnx.helper.tensor_dtype_to_np_dtype(node.y.element_type).kind != "f":
        raise UnsupportedError("no layer divides whole numbers")
    (x, other, is_swapped), shape = _operands(net, node), node.y.shape
    if is_swapped:
        return multiply(net, net.power(x, power=-1), shape, other)
    if other.is_constant:
        with np.errstate(divide="ignore"):
            return multiply(net, x, shape, Value.of(1 / other.constant()))
    return _with_variable(net, "Scale", x, shape, net.power(other, power=-1), other.shape)


@rule("Pow")
def raised(net: Builder, node: Node) -> Bottom:
    (x, other, is_swapped) = _operands(net, node)
    if other.scalar is None or (is_swapped and other.scalar <= 0):
        raise UnsupportedError("either its exponent must be one number, or its base one positive number")
    return net.add("Exp", x, exp_param={"base": other.scalar}) if is_swapped else net.power(x, power=other.scalar)


@rule("Sum", "Mean")
def summed(net: Builder, node: Node) -> Bottom:
    terms = [net.expand(x, x.shape, node.y.shape) for x in node.inputs]
    coefficients = [1 / len(terms)] * len(terms) if node.op == "Mean" else []
    return net.add("Eltwise", *terms, eltwise_param={"coeff": coefficients}) if terms[1:] else terms[0]


@rule("Max", "Min", "Or")
def extreme(net: Builder, node: Node) -> Bottom:
    if len(node.inputs) == 1:
        return node.x
    if len(node.inputs) == 2 and any(x.scalar is not None for x in node.inputs):
        x, other, _ = _operands(net, node)
        bound = float(other.constant().item())
        return clip(net, x, bound, inf) if node.op != "Min" else clip(net, x, -inf, bound)
    sign = -1 if node.op == "Min" else 1
    rivals = [net.power(net.expand(x, x.shape, node.y.shape), scale=sign) for x in node.inputs]
    return net.power(net.add("Eltwise", *rivals, eltwise_param={"operation": "MAX"}), scale=sign)


@rule("Not")
def negated(net: Builder, node: Node) -> Bottom:
    return net.power(node.x, scale=-1, shift=1)


@rule("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
def compared(net: Builder, node: Node) -> Bottom:
    """By the sign of the difference. What holds for equals is the negation of what does not."""
    difference = subtracted(net, node)
    assert isinstance(difference, Bottom)
    if node.op == "Equal":
        difference = net.add("AbsVal", difference)
    y = net.add("Threshold", net.power(difference, scale=-1 if node.op in ("Less", "GreaterOrEqual") else 1))
    return net.power(y, scale=-1, shift=1) if node.op.endswith("Equal") else y


@rule("Where")
def chosen(net: Builder, node: Node) -> Bottom:
    """condition * a + (1 - condition) * b."""
    (condition, *choices), shape = node.inputs, node.y.shape
    if any(x.is_constant and not np.isfinite(x.constant()).all() for x in choices):
        raise UnsupportedError("it chooses an infinity")
    if not condition.is_constant:
        gate = net.expand(condition, condition.shape, shape)
        gates = gate, net.power(gate, scale=-1, shift=1)
        return net.add("Eltwise", *(multiply(net, gate, shape, x) for gate, x in zip(gates, choices, strict=True)))
    (x, other), mask = choices, condition.constant()
    if x.is_constant:
        x, other, mask = other, x, ~mask
    y = multiply(net, net.expand(x, x.shape, shape), shape, Value.of(mask))
    if other.is_constant:
        return add(net, y, shape, Value.of(other.constant() * ~mask))
    return net.add("Eltwise", y, multiply(net, net.expand(other, other.shape, shape), shape, Value.of(~mask)))
