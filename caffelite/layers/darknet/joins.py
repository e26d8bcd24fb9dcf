"""Combining blobs whose shapes differ."""

from itertools import count

from caffelite.engine import Shape, Tensor, pad
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import EltwiseParameter


class Shortcut(OpLayer, type="Shortcut", bottoms=(2, None), tops=1):
    """The sum of the bottoms, weighted by `coeff`. Each is cut, or filled with zeros, to the first one's shape.

    Before that, a map that is n times as large gives every nth pixel, and one n times as small goes to every nth.
    """

    param: EltwiseParameter
    narrows = "as an epilogue"

    def value(self, *xs: Tensor) -> Tensor:
        coefficients = self.param.coeff or [1.0] * len(xs)
        if len(coefficients) != len(xs):
            raise DefinitionError(f"coeff must be given once for each of the {len(xs)} bottoms")
        shape = xs[0].shape
        if any(x.ndim < 2 or x.ndim != len(shape) or x.shape[0] != shape[0] for x in xs):
            raise ShapeError("the bottoms must have the same batch size and number of axes, which is at least 2")
        first, *others = (_fitted(x, shape) * c for x, c in zip(xs, coefficients, strict=True))
        return sum(others, first)


def _fitted(x: Tensor, shape: Shape) -> Tensor:
    for axis in range(2, x.ndim):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if (step := _ratio(size, shape[axis])) > 1:
            x = x[(*[slice(None)] * axis, slice(None, None, step))]
        elif (step := _ratio(shape[axis], size)) > 1:
            x = pad(x.reshape(*before, size, 1, *after), axis + 1, [0], [step]).reshape(*before, size * step, *after)
    return pad(x, 1, [0] * (x.ndim - 1), shape[1:])


def _ratio(large: int, small: int) -> int:
    """large // small, or 1 if that is less. It is found by comparing, so one plan serves all sizes with that ratio."""
    return next(n for n in count(1) if small < 1 or large < (n + 1) * small)


class ScaleChannels(OpLayer, type="ScaleChannels", bottoms=2, tops=1):
    """y = x * gate, where the gate has x's leading axes and is repeated along those where its length is 1."""

    narrows = "by itself"

    def value(self, x: Tensor, gate: Tensor) -> Tensor:
        if gate.ndim > x.ndim or any(size not in (1, full) for size, full in zip(gate.shape, x.shape, strict=False)):
            raise ShapeError(f"a gate of shape {gate.shape} does not fit {x.shape}")
        return x * gate.aligned(0, x.ndim)
