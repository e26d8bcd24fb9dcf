"""Arithmetic on each element by itself. A back end fuses it into whatever computes its inputs."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.dtypes import NARROW_DTYPES
from caffelite.ir.ops.leaves import Literal, constant, full
from caffelite.ir.records import record
from caffelite.ir.sizes import Size, same_shape
from caffelite.ir.tensor import Op, Operand, Order, Shape, Tensor, method, plain


class Function(NamedTuple):
    """What is true of a pointwise function on every back end. Each of those has a way to compute it, by its name."""

    gradient: Callable[..., Sequence[Tensor | None]] | None
    """From (y, dy, *inputs), each input's. Where it can, it uses the result y, so that no input need be kept."""
    neutral: tuple[float | None, ...] = ()
    """The left and the right operand that leave the other one as it is."""
    costly: bool = False
    """Whether it is better stored than computed twice."""
    compares: bool = False
    """Whether it gives only 0 and 1."""


_COMPARISON = Function(lambda y, dy, a, b: (None, None), compares=True)

FUNCTIONS = {
    "add": Function(lambda y, dy, a, b: (dy, dy), neutral=(0, 0)),
    "subtract": Function(lambda y, dy, a, b: (dy, -dy), neutral=(None, 0)),
    "multiply": Function(lambda y, dy, a, b: (dy * b, dy * a), neutral=(1, 1)),
    "divide": Function(lambda y, dy, a, b: (dy / b, -dy * y / b), neutral=(None, 1), costly=True),
    "negate": Function(lambda y, dy, x: (-dy,)),
    "absolute": Function(lambda y, dy, x: (dy * sign(x),)),
    "fma": Function(lambda y, dy, a, b, c: (dy * b, dy * a, dy)),
    "maximum": Function(lambda y, dy, a, b: (where(y > b, dy, 0), where(y > b, 0, dy))),
    "minimum": Function(lambda y, dy, a, b: (where(y < b, dy, 0), where(y < b, 0, dy))),
    "sqrt": Function(lambda y, dy, x: (0.5 * dy / y,), costly=True),
    "exp": Function(lambda y, dy, x: (dy * y,), costly=True),
    "log": Function(lambda y, dy, x: (dy / x,), costly=True),
    "tanh": Function(lambda y, dy, x: (dy * (1 - y * y),), costly=True),
    "sigmoid": Function(lambda y, dy, x: (dy * y * (1 - y),), costly=True),
    "power": Function(
        lambda y, dy, x, p: (dy * p * x ** (p.op.value - 1) if p.op.value else None, None), (None, 1), costly=True
    ),
    "where": Function(lambda y, dy, condition, a, b: (None, where(condition, dy, 0), where(condition, 0, dy))),
    "truncate": Function(lambda y, dy, x: (None,)),
    "copy": Function(lambda y, dy, x: (dy,)),
    "less": _COMPARISON,
    "at_most": _COMPARISON,
    "equal": _COMPARISON,
    "binade": Function(gradient=None),  # the power of two at or below |x|
    **{f"to {dtype.name}": Function(gradient=None, costly=True) for dtype in NARROW_DTYPES},
}

_DEEPEST_FOLD = 64  # ops behind a folded coefficient. Each link repeats its chain's, so an endless one is quadratic


@record
class Pointwise(Op):
    """One of the `FUNCTIONS`. Each input is a scalar or has the result's rank."""

    function: str

    def result_shape(self, *inputs: Tensor) -> Shape:
        shape: Shape = ()
        for other in (x.shape for x in inputs if x.shape and x.shape is not shape):
            if not shape:
                shape = other
            elif not same_shape(shape, other):
                pairs = list(zip(shape, other, strict=True))
                if not all(a == 1 or b == 1 or a == b for a, b in pairs):
                    raise ShapeError(f"shapes {' and '.join(map(str, sorted([shape, other])))} do not fit together")
                shape = tuple([b if a == 1 else a for a, b in pairs])
        return shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return leading_order(len(shape), inputs)

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        for neutral, x, other in zip(FUNCTIONS[self.function].neutral, inputs, reversed(inputs), strict=False):
            if isinstance(x.op, Literal) and x.op.value == neutral and x.shape in ((), other.shape):
                return other
        return None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
        if (rule := FUNCTIONS[self.function].gradient) is None:
            raise DefinitionError(f"the function '{self.function}' has no gradient")
        gradients = zip(inputs, rule(y, dy, *inputs), strict=True)
        return [None if dx is None or isinstance(x.op, Literal) else sum_to(dx, x.shape) for x, dx in gradients]


@record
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
        shapes = [c.shape for c in coefficients if c.count != 1]
        if not all(c.learned for c in coefficients) or any(shape != shapes[0] for shape in shapes):
            return None
        return affine(start, first_scale * scale, first_shift * scale + shift)


@record
class Reloaded(Pointwise):
    """x as a later pass would read it from its blob. No rewrite that changes rounding looks through it."""

    function: str = "copy"
    order: Order = ()
    learned: bool = False

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order

    def is_learned(self, *inputs: Tensor) -> bool:
        return self.learned


def leading_order(rank: int, tensors: Sequence[Tensor]) -> Order:
    """The order of the tensor with the most long axes. The plain order loses ties, since it is only a default."""
    default = plain(rank)
    ranked = [(x.long_rank, x.order != default, x.order) for x in tensors if x.ndim == rank]
    return max(ranked)[-1] if ranked else default


def unfoldable(x: Tensor) -> Tensor:
    """x, in a form that no later Affine folds into.

    Slicing and padding take this form, since they vanish at some sizes, and folding changes how a result is rounded.
    """
    return apply("copy", x) if isinstance(x.op, Affine) else x


def _as_tensor(x: Operand) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return constant(x) if isinstance(x, Size) or (not isinstance(x, int | float) and np.ndim(x)) else full((), x)


def _aligned(operands: Sequence[Operand]) -> list[Tensor]:
    tensors = list(map(_as_tensor, operands))
    rank = max([x.ndim for x in tensors])
    return [x if x.ndim in (0, rank) else x.aligned(rank - x.ndim, rank) for x in tensors]


def apply(function: str, *operands: Operand) -> Tensor:
    return Pointwise(function)(*_aligned(operands))


def _define_operator(function: str, name: str, reflected: str) -> None:
    method(name)(lambda a, b: apply(function, a, b))
    method(reflected)(lambda a, b: apply(function, b, a))


_define_operator("add", "__add__", "__radd__")
_define_operator("subtract", "__sub__", "__rsub__")
_define_operator("multiply", "__mul__", "__rmul__")
_define_operator("divide", "__truediv__", "__rtruediv__")
_define_operator("less", "__lt__", "__gt__")
_define_operator("at_most", "__le__", "__ge__")
method("__eq__")(lambda a, b: equal(a, b))  # sets and dicts go by identity, but `in` on a list would call this
method("__ne__")(lambda a, b: 1 - equal(a, b))
method("__neg__")(lambda x: apply("negate", x))
method("__abs__")(lambda x: apply("absolute", x))


@method("__pow__")
def _power(x: Tensor, exponent: float) -> Tensor:
    if not isinstance(exponent, Real):
        raise TypeError("an exponent must be a number: write exp(y * log(x)) for x ** y")
    return apply("power", x, float(exponent))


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
