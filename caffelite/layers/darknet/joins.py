"""Combining blobs whose shapes differ."""

from caffelite.engine import Tensor, pad
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import EltwiseParameter


class Shortcut(OpLayer, type="Shortcut", bottoms=(2, None), tops=1):
    """The sum of the bottoms, weighted by `coeff`. Each is cut, or filled with zeros, to the first one's channels."""

    param: EltwiseParameter
    narrows = "as an epilogue"

    def value(self, *xs: Tensor) -> Tensor:
        coefficients = self.param.coeff or [1.0] * len(xs)
        if len(coefficients) != len(xs):
            raise DefinitionError(f"coeff must be given once for each of the {len(xs)} bottoms")
        if any(x.ndim < 2 or x.shape[:1] + x.shape[2:] != xs[0].shape[:1] + xs[0].shape[2:] for x in xs):
            raise ShapeError("the bottoms may differ only in their number of channels")
        first, *others = (pad(x, 1, [0], xs[0].shape[1:2]) * c for x, c in zip(xs, coefficients, strict=True))
        return sum(others, first)


class ScaleChannels(OpLayer, type="ScaleChannels", bottoms=2, tops=1):
    """y = x * gate, where the gate has x's leading axes and is repeated along those where its length is 1."""

    narrows = "by itself"

    def value(self, x: Tensor, gate: Tensor) -> Tensor:
        if gate.ndim > x.ndim or any(size not in (1, full) for size, full in zip(gate.shape, x.shape, strict=False)):
            raise ShapeError(f"a gate of shape {gate.shape} does not fit {x.shape}")
        return x * gate.aligned(0, x.ndim)
