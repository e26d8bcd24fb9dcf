"""How the face forks scale features and weights to unit length."""

from caffelite.engine import Tensor, current_graph, sqrt, with_gradient
from caffelite.layers.base import TEST
from caffelite.layers.op_layer import OpLayer

FACE_EPS = 1e-6


def face_norm(x: Tensor, axis: int, kind: str = "L2", eps: float = FACE_EPS) -> Tensor:
    """The "L1" or "L2" norm along an axis, which `eps` keeps from 0."""
    return abs(x).sum([axis]) + eps if kind == "L1" else sqrt((x * x).sum([axis]) + eps)


def unit_weights(layer: OpLayer, weights: Tensor, axis: int, eps: float) -> Tensor:
    """A layer's first parameter, with unit length along `axis`. The gradient does not see that scaling.

    Training stores the result, so that each update starts from the sphere. A test leaves the blob as it is, and so
    scales and packs the weights only when they change.
    """
    unit = weights * (1 / face_norm(weights, axis, eps=eps))
    if layer.phase == TEST:
        return with_gradient(unit, [weights], lambda _, dy: [dy])
    if current_graph().differentiating:
        return weights  # the forward pass has scaled them
    current_graph().write(layer.blobs[0], unit)
    return unit
