"""Arithmetic on each element by itself. A back end fuses it into whatever computes its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from caffelite.engine.ops.leaves import Literal, constant, full
from caffelite.engine.tensor import Op, Operand, Order, Shape, Tensor, plain
from caffelite.errors import DefinitionError, ShapeError

_GRADIENTS: dict[str, Callable[..., Sequence[Tensor | None]]] = {
    # Where it can be, a gradient is in terms of the result y, so that the input need not be kept.
    "add": lambda y, dy, a, b: (dy, dy),
    "subtract": lambda y, dy, a, b: (dy, -dy),
    "multiply": lambda y, dy, a, b: (dy * b, dy * a),
    "divide": lambda y, dy, a, b: (dy / b, -dy * y / b),
    "negate": lambda y, dy, x: (-dy,),
    "absolute": lambda y, dy, x: (dy * sign(x),),
    "fma": lambda y, dy, a, b, c: (dy * b, dy * a, dy),
    "maximum": lambda y, dy, a, b: (where(y > b, dy, 0), where(y > b, 0, dy)),
    "minimum": lambda y, dy, a, b: (where(y < b, dy, 0), where(y < b, 0, dy)),
    "sqrt": lambda y, dy, x: (0.5 * dy / y,),
    "exp": lambda y, dy, x: (dy * y,),
    "log": lambda y, dy, x: (dy / x,),
    "tanh": lambda y, dy, x: (dy * (1 - y * y),),
    "sigmoid": lambda y, dy, x: (dy * y * (1 - y),),
    "power": lambda y, dy, x, p: (dy * p * x ** (p.op.value - 1) if p.op.value else None, None),
    "where": lambda y, dy, condition, a, b: (None, where(condition, dy, 0), where(condition, 0, dy)),
    "truncate": lambda y, dy, x: (None,),
    **dict.fromkeys(("less", "at_most", "equal"), lambda y, dy, a, b: (None, None)),
}

_NEUTRAL = {"add": (0, 0), "subtract": (None, 0), "multiply": (1, 1), "divide": (None, 1), "power": (None, 1)}
"""The left and right operands that leave the other one as it is."""
_DEEPEST_FOLD = 64  # ops behind a folded coefficient. Each link repeats its chain's, so an endless one is quadratic


@dataclass(frozen=True)
class Pointwise(Op):
    """One of `kernels.formula.FUNCTIONS`. Each input is a scalar or has the result's rank."""

    function: str

    def result_shape(self, *inputs: Tensor) -> Shape:
        shapes = {x.shape for x in inputs if x.shape}
        if len(shapes) < 2:
            return shapes.pop() if shapes else ()
        sizes = [set(sizes) - {1} for sizes in zip(*shapes, strict=True)]
        if any(len(size) > 1 for size in sizes):
            raise ShapeError(f"shapes {' and '.join(map(str, sorted(shapes)))} do not fit together")
        return tuple([size.pop() if size else 1 for size in sizes])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return leading_order(len(shape), inputs)

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        for neutral, x, other in zip(_NEUTRAL.get(self.function, ()), inputs, reversed(inputs), strict=False):
            if isinstance(x.op, Literal) and x.op.value == neutral and x.shape in ((), other.shape):
                return other
        return None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        if self.function not in _GRADIENTS:
            raise DefinitionError(f"the function '{self.function}' has no gradient")
        gradients = zip(inputs, _GRADIENTS[self.function](y, dy, *inputs), strict=True)
        return [None if dx is None or isinstance(x.op, Literal) else sum_to(dx, x.shape) for x, dx in gradients]


@dataclass(frozen=True)
class Affine(Pointwise):
    """x * scale + shift. With learned coefficients, two in a row become one: this is what folds BatchNorm and Scale.

    Each link of such a chain is defined from the chain's start, whichever links are stored. The weights of a
    convolution before it stay as they are.
    """

    function: str = "fma"

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        x, scale, shift = inputs
        if not isinstance(x.op, Affine) or x.inputs[2].depth > _DEEPEST_FOLD:
            return None
        start, first_scale, first_shift = x.inputs
        coefficients = scale, shift, first_scale, first_shift
        if not all(c.learned for c in coefficients) or len({c.shape for c in coefficients if c.count != 1}) > 1:
            return None
        return affine(start, first_scale * scale, first_shift * scale + shift)


def leading_order(rank: int, tensors: Sequence[Tensor]) -> Order:
    """The order of the largest tensor. The plain order loses ties, since it is also what a tensor has by default."""
    default = plain(rank)
    return max([(x.count, x.order != default, x.order) for x in tensors if x.ndim == rank])[-1]


def _aligned(operands: Sequence[Operand]) -> list[Tensor]:
    tensors = [x if isinstance(x, Tensor) else constant(x) if np.ndim(x) else full((), x) for x in operands]
    rank = max([x.ndim for x in tensors])
    return [x if x.ndim in (0, rank) else x.aligned(rank - x.ndim, rank) for x in tensors]


def apply(function: str, *operands: Operand) -> Tensor:
    return Pointwise(function)(*_aligned(operands))


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum over the axes along which something of this shape was broadcast to x."""
    if x.shape == shape:
        return x
    return x.sum(axis for axis in range(x.ndim) if not shape or shape[axis] == 1).reshape(*shape)


def affine(x: Tensor, scale: Operand = 1.0, shift: Operand = 0.0) -> Tensor:
    return Affine()(*_aligned((x, scale, shift)))


def fma(a: Operand, b: Operand, c: Operand) -> Tensor:
    return apply("fma", a, b, c)


def maximum(a: Operand, b: Operand) -> Tensor:
    """A NaN in `a` stays. In a tie, `b` gets the gradient."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply("minimum", a, b)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    return apply("where", condition, yes, no)


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def sign(x: Tensor) -> Tensor:
    return (x > 0) - (x < 0)


def truncate(x: Tensor) -> Tensor:
    return apply("truncate", x)


def sqrt(x: Tensor) -> Tensor:
    return apply("sqrt", x)


def exp(x: Tensor) -> Tensor:
    return apply("exp", x)


def log(x: Tensor) -> Tensor:
    return apply("log", x)


def tanh(x: Tensor) -> Tensor:
    return apply("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    return apply("sigmoid", x)
