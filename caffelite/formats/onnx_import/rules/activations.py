"""Functions of each element by itself."""

from math import inf, prod

import numpy as np
import onnx

from caffelite.formats.onnx_import.builder import Bottom, Builder, rule, unless, with_rank
from caffelite.formats.onnx_import.graph import Node, UnsupportedError
from caffelite.formats.onnx_import.rules.arithmetic import clip, multiply

SAME_LAYER = {
    "Abs": "AbsVal",
    "Exp": "Exp",
    "HardSwish": "HardSwish",
    "Log": "Log",
    "Mish": "Mish",
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Tanh": "TanH",
}
_POWERS = {"Neg": {"scale": -1.0}, "Reciprocal": {"power": -1.0}, "Sqrt": {"power": 0.5}}


@rule(*SAME_LAYER)
def same_layer(net: Builder, node: Node) -> Bottom:
    return net.add(SAME_LAYER[node.op], node.x)


@rule(*_POWERS)
def power(net: Builder, node: Node) -> Bottom:
    return net.power(node.x, **_POWERS[node.op])


@rule("LeakyRelu")
def leaky_relu(net: Builder, node: Node) -> Bottom:
    return net.add("ReLU", node.x, relu_param={"negative_slope": node.get("alpha", 0.01)})


@rule("PRelu")
def prelu(net: Builder, node: Node) -> Bottom:
    x, slope = node.inputs
    if slope.is_constant and x.rank > 1 and prod(slope.shape) == with_rank(slope.shape, x.rank)[1]:
        slopes = slope.constant().ravel()
        if slopes.size == 1:
            return net.add("PReLU", x, blobs=[slopes[0]], prelu_param={"channel_shared": True})
        return net.add("PReLU", x, blobs=[slopes])
    below = multiply(net, net.add("ReLU", net.power(x, scale=-1)), x.shape, slope)
    return net.add("Eltwise", net.add("ReLU", x), below, eltwise_param={"coeff": [1, -1]})


@rule("Clip")
def clipped(net: Builder, node: Node) -> Bottom:
    return clip(net, node.x, float(np.ravel(node.optional(1, -inf))[0]), float(np.ravel(node.optional(2, inf))[0]))


@rule("Elu")
def elu(net: Builder, node: Node) -> Bottom:
    return net.add("ELU", node.x, elu_param={"alpha": unless(node.get("alpha", 1), 1)})


@rule("Selu")
def selu(net: Builder, node: Node) -> Bottom:
    y = net.add("ELU", node.x, elu_param={"alpha": node.get("alpha", 1.6732632)})
    return net.power(y, scale=node.get("gamma", 1.050701))


@rule("Celu")
def celu(net: Builder, node: Node) -> Bottom:
    if (alpha := node.get("alpha", 1)) <= 0:
        raise UnsupportedError("its alpha must be positive")
    return net.power(net.add("ELU", net.power(node.x, scale=1 / alpha)), scale=alpha)


@rule("HardSigmoid")
def hard_sigmoid(net: Builder, node: Node) -> Bottom:
    alpha, beta = np.float32(node.get("alpha", 0.2)), node.get("beta", 0.5)
    settings = {"alpha": unless(alpha, np.float32(1 / 6)), "beta": unless(beta, 0.5)}
    return net.add("HardSigmoid", node.x, hard_sigmoid_param=settings)


@rule("Swish")
def swish(net: Builder, node: Node) -> Bottom:
    return net.add("Swish", node.x, swish_param={"beta": unless(node.get("alpha", 1), 1)})


@rule("Gelu")
def gelu(net: Builder, node: Node) -> Bottom:
    return net.add("GELU", node.x, gelu_param={"approximate": unless(node.get("approximate") == "tanh", False)})


@rule("Softsign")
def softsign(net: Builder, node: Node) -> Bottom:
    divisor = net.power(net.add("AbsVal", node.x), shift=1, power=-1)
    return net.add("Eltwise", node.x, divisor, eltwise_param={"operation": "PROD"})


@rule("ThresholdedRelu")
def thresholded_relu(net: Builder, node: Node) -> Bottom:
    gate = net.add("Threshold", node.x, threshold_param={"threshold": node.get("alpha", 1)})
    return net.add("Eltwise", node.x, gate, eltwise_param={"operation": "PROD"})


@rule("Sign")
def sign(net: Builder, node: Node) -> Bottom:
    above, below = (net.add("Threshold", net.power(node.x, scale=side)) for side in (1, -1))
    return net.add("Eltwise", above, below, eltwise_param={"coeff": [1, -1]})


@rule("Dropout")
def dropout(net: Builder, node: Node) -> Bottom:
    return net.add("Dropout", node.x, dropout_param={"dropout_ratio": float(node.optional(1, 0.5))})


@rule("Cast")
def cast(net: Builder, node: Node) -> Bottom:
    """Blobs hold floats, which serve for whole numbers and truth values too."""
    old, new = (onnx.helper.tensor_dtype_to_np_dtype(value.element_type) for value in (node.x, node.y))
    if new.kind == "f" or old.kind == "b" or (old.kind in "iu" and np.can_cast(old, new, "same_kind")):
        return node.x
    if new.kind == "b":
        return net.add("Threshold", net.add("AbsVal", node.x))
    raise UnsupportedError(f"no layer rounds {old} to {new}")
