"""Groups of nodes that are one layer. The last node of a group becomes the whole, and the rest are then unread."""

from collections.abc import Callable, Iterator
from math import isclose, pi, prod, sqrt
from typing import Any

import numpy as np

from caffelite.formats.onnx_import.builder import with_rank
from caffelite.formats.onnx_import.graph import Graph, Node, Value
from caffelite.formats.onnx_import.rules.shaping import fill_of, margins
from caffelite.formats.onnx_import.windows import Windows

Pattern = str | float | tuple[Any, ...]
"""An op with the patterns of its first inputs, a constant number, or a name. One in capitals stands for a constant."""
Bound = dict[str, Value]

_COMMUTING = "Add", "Mul", "Max", "Min"
_RESHAPING = "Reshape", "Flatten", "Squeeze", "Unsqueeze"


def matches(pattern: Pattern, value: Value, bound: Bound) -> Iterator[Bound]:
    """Each way in which the value fits. An op written as `Op:name` gives its result that name."""
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value and (value.is_constant or not pattern.isupper()):
            yield bound | {pattern: value}
    elif not isinstance(pattern, tuple):
        if value.scalar is not None and isclose(value.scalar, pattern, rel_tol=1e-6):
            yield bound
    elif value.node and value is value.node.y and len(value.node.inputs) >= len(pattern) - 1:
        (op, _, name), inputs = pattern[0].partition(":"), value.node.inputs
        if value.node.op != op or (op in _COMMUTING and len(inputs) != 2) or bound.get(name, value) is not value:
            return
        for order in [inputs, inputs[::-1]] if op in _COMMUTING else [inputs]:
            ways = [bound | {name: value} if name else bound]
            for part, operand in zip(pattern[1:], order, strict=False):
                ways = [longer for way in ways for longer in matches(part, operand, way)]
            yield from ways


def _halved_product(gate: Pattern) -> list[Pattern]:
    """x * gate / 2, in each order."""
    return [("Mul", ("Mul", "x", gate), 0.5), ("Mul", ("Mul", "x", 0.5), gate), ("Mul", "x", ("Mul", gate, 0.5))]


def _sixth(pattern: Pattern) -> list[Pattern]:
    return [("Div", pattern, 6), ("Mul", pattern, 1 / 6)]


_RELU6 = "Clip", ("Add", "x", 3), 0, 6
_ERFS = [("Erf", ("Div", "x", sqrt(2))), ("Erf", ("Mul", "x", sqrt(0.5)))]
_CUBES = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_TANHS = [("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), sqrt(2 / pi))) for cube in _CUBES]

_ACTIVATIONS: list[tuple[str, dict[str, Any], list[Pattern]]] = [
    ("Swish", {}, [("Mul", "x", ("Sigmoid", "x"))]),
    ("Mish", {}, [("Mul", "x", ("Tanh", ("Softplus", "x")))]),
    ("Softplus", {}, [("Where", ("Greater", "x", 20), "x", ("Softplus", "x"))]),
    ("HardSwish", {}, _sixth(("Mul", "x", _RELU6))),
    ("HardSigmoid", {"alpha": 1 / 6}, _sixth(_RELU6)),
    ("Gelu", {}, [form for erf in _ERFS for form in _halved_product(("Add", erf, 1))]),
    ("Gelu", {"approximate": "tanh"}, [form for tanh in _TANHS for form in _halved_product(("Add", tanh, 1))]),
]

Fusion = Callable[..., bool]
"""Takes the last node and the named values. It changes the node and returns True, unless a condition fails."""
_FUSIONS: list[tuple[Pattern, Fusion]] = []


def fusion(*patterns: Pattern) -> Callable[[Fusion], Fusion]:
    def register(function: Fusion) -> Fusion:
        _FUSIONS.extend((pattern, function) for pattern in patterns)
        return function

    return register


def fuse(graph: Graph) -> None:
    for node in graph.nodes:
        _fuse_activation(node)
        for pattern, function in _FUSIONS:
            for bound in matches(pattern, node.y, {}):
                if function(node, **{name.lower(): value for name, value in bound.items()}):
                    break
    graph.prune()


def _fuse_activation(node: Node) -> None:
    for op, attributes, patterns in _ACTIVATIONS:
        for bound in (bound for pattern in patterns for bound in matches(pattern, node.y, {})):
            if bound["x"].shape == node.y.shape:
                node.become(op, bound["x"], **attributes)
                return


def maker(value: Value) -> Node:
    assert value.node is not None
    return value.node


@fusion(("Mul", "x", ("HardSigmoid:gate", "x")))
def _hard_swish(node: Node, x: Value, gate: Value) -> bool:
    if not isclose(maker(gate).get("alpha", 0.2), 1 / 6, rel_tol=1e-6) or maker(gate).get("beta", 0.5) != 0.5:
        return False
    node.become("HardSwish", x)
    return True


@fusion(("Mul", "x", ("Sigmoid", ("Mul", "x", "BETA"))))
def _swish(node: Node, x: Value, beta: Value) -> bool:
    if beta.scalar is None or x.shape != node.y.shape:
        return False
    node.become("Swish", x, alpha=beta.scalar)
    return True


@fusion(("Add", ("MatMul", "x", "WEIGHTS"), "BIAS"))
def _linear(node: Node, x: Value, weights: Value, bias: Value) -> bool:
    if weights.rank != 2 or bias.shape != weights.shape[1:]:
        return False
    node.become("Gemm", x, weights, bias)
    return True


@fusion(("Reshape", ("Transpose:moved", ("Reshape:split", "x"))))
def _channel_shuffle(node: Node, x: Value, split: Value, moved: Value) -> bool:
    is_grouped = split.rank > 2 and x.shape[:2] == (split.shape[0], prod(split.shape[1:3]))
    if not is_grouped or node.y.shape != x.shape or maker(moved).get("perm") != [0, 2, 1, *range(3, split.rank)]:
        return False
    node.become("ChannelShuffle", x, group=split.shape[1])
    return True


@fusion(*(("Where", test, "x", ("Mul", "x", "SLOPE")) for test in [("Less", 0, "x"), ("Greater", "x", 0)]))
def _prelu(node: Node, x: Value, slope: Value) -> bool:
    if x.shape != node.y.shape:
        return False
    node.become("PRelu", x, slope)
    return True


@fusion(("Gather", "x", "PLACES"))
def _gather_of_all(node: Node, x: Value, places: Value) -> bool:
    """PyTorch's newer exporter writes `as_strided` so."""
    if not np.array_equal(places.constant().ravel(), np.arange(x.shape[node.axis()])):
        return False
    node.become("Reshape", x)
    return True


@fusion(*((outer, (inner, "x")) for outer in _RESHAPING for inner in _RESHAPING))
def _one_reshape(node: Node, x: Value) -> bool:
    node.become("Identity" if x.shape == node.y.shape else "Reshape", x)
    return True


@fusion(*((product, (op, "x")) for product in ("Gemm", "MatMul") for op in _RESHAPING))
def _implied_flatten(node: Node, x: Value) -> bool:
    """InnerProduct flattens its bottom by itself."""
    if node.get("transA") or x.rank < 2 or node.x.shape != (x.shape[0], prod(x.shape[1:])):
        return False
    node.inputs[0] = x
    return True


@fusion(*((op, ("Pad:padded", "x")) for op in ("Conv", "AveragePool", "MaxPool")))
def _padded_windows(node: Node, x: Value, padded: Value) -> bool:
    pad = maker(padded)
    if pad.get("mode", "constant") != "constant" or not all(value.is_constant for value in pad.inputs[1:]):
        return False
    (before, after), windows = margins(pad), Windows.of(node)
    is_neutral = fill_of(pad) <= np.finfo(np.float32).min if node.op == "MaxPool" else fill_of(pad) == 0
    if not is_neutral or any(before[:2] + after[:2]) or min(before + after) < 0:
        return False
    pads = np.add(before[2:] + after[2:], windows.before + windows.after)
    if node.op != "Conv" and (any(windows.before + windows.after) or (pads >= windows.kernel * 2).any()):
        return False
    node.inputs[0] = x
    node.attributes |= {"pads": pads.tolist(), "auto_pad": "NOTSET", "count_include_pad": 1}
    return True


_CENTRED = "Sub", "x", ("ReduceMean:mean", "x")
_SQUARES = ("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED)


@fusion(*(("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean:variance", square), "EPS"))) for square in _SQUARES))
def _layer_norm(node: Node, x: Value, mean: Value, variance: Value, eps: Value) -> bool:
    """As written before opset 17, and by hand for channels that come first."""
    axes = [axis for axis, (old, new) in enumerate(zip(x.shape, mean.shape, strict=False)) if old != new]
    if eps.scalar is None or mean.shape != variance.shape or not mean.rank == x.rank == node.y.rank:
        return False
    if not axes or axes[-1] - axes[0] >= len(axes):
        return False
    node.become("LayerNormalization", x, axis=axes[0], num_axes=len(axes), epsilon=eps.scalar)
    return True


@fusion(("Reshape", ("InstanceNormalization:norm", ("Reshape:grouped", "x"), "ONES", "ZEROS")))
def _group_norm(node: Node, x: Value, grouped: Value, norm: Value, ones: Value, zeros: Value) -> bool:
    is_grouped = x.rank > 1 and grouped.shape[0] == x.shape[0] and x.shape[1] % grouped.shape[1] == 0
    if not is_grouped or node.y.shape != x.shape or (ones.constant() != 1).any() or zeros.constant().any():
        return False
    node.become("GroupNormalization", x, num_groups=grouped.shape[1], epsilon=maker(norm).get("epsilon", 1e-5))
    return True


@fusion(*(("Add", ("Mul", (f"{op}Normalization:norm", "x"), "SCALE"), "BIAS") for op in ("Layer", "Group")))
def _affine_norm(node: Node, x: Value, norm: Value, scale: Value, bias: Value) -> bool:
    """A norm that has no scale and bias yet takes in those that follow it."""
    bare = maker(norm)
    first, count = bare.axis(1), bare.get("num_axes", 1)
    shape = x.shape[first : first + count]
    aligned = with_rank((*shape, *[1] * (x.rank - first - count)), x.rank)
    if len(bare.inputs) > 1 or any(with_rank(operand.shape, x.rank) != aligned for operand in (scale, bias)):
        return False
    node.become(bare.op, x, *(Value.of(v.constant().reshape(shape)) for v in (scale, bias)), **bare.attributes)
    return True
