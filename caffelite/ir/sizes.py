"""Sizes that are expressions of a pass's input sizes, so that one plan serves many shapes.

A `Size` stands in for an int. Arithmetic on it builds an expression, and it carries its value for the shape at hand,
the *hint*. Whatever code learns about a Size is recorded as a *guard*, and the plan serves every shape that passes:

| Code that                                            | Records                                       |
|------------------------------------------------------|-----------------------------------------------|
| does arithmetic, or calls a function of this module  | nothing                                       |
| compares it, or tests whether it is 0                | that the answer stays the same                |
| needs a real int: `range`, `hash`, `str`, NumPy      | that its value stays the same: it is *pinned* |

So any code is right with Sizes in place of ints. A choice that changes only speed reads `hint`, and records nothing.
Every function here takes plain ints too, and to `isinstance` and a type checker a Size is an int.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import is_dataclass
from numbers import Integral
from typing import Any

from caffelite.ir import expressions
from caffelite.ir.expressions import Operation
from caffelite.ir.expressions import Size as Size
from caffelite.ir.expressions import hint as hint
from caffelite.ir.expressions import settled as settled


def is_symbolic(size: int) -> bool:
    return type(settled(size)) is Size


def fixed(size: int) -> int:
    """The value, under a guard. Unlike pinning, this is for a size that is known to have few values."""
    return hint(size) if size == hint(size) else size


def same(a: int, b: int) -> bool:
    """Whether they are equal at every shape. So False means only that they may differ."""
    if type(a) is not Size and type(b) is not Size:
        return a == b
    a, b = settled(a), settled(b)
    return a is b if Size in (type(a), type(b)) else a == b


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    if Size in map(type, a) or Size in map(type, b):
        return a is b or (len(a) == len(b) and all(map(same, a, b)))
    return tuple(a) == tuple(b)


def settled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(settled, shape) if Size in map(type, shape) else shape)


def ceil_div(a: int, b: int) -> int:
    """For a positive b."""
    return (a + b - 1) // b


def smaller(a: int, b: int) -> int:
    """`min`, without a guard."""
    if type(a) is int and type(b) is int:
        return a if a < b else b
    return expressions.extreme(Operation.SMALLER, _operand(a), _operand(b))


def larger(a: int, b: int) -> int:
    """`max`, without a guard."""
    if type(a) is int and type(b) is int:
        return b if a < b else a
    return expressions.extreme(Operation.LARGER, _operand(a), _operand(b))


def below(a: int, b: int) -> int:
    """`a < b` as 1 or 0, without a guard."""
    return expressions.below(_operand(a), _operand(b))


def select(condition: int, yes: int, no: int) -> int:
    """`yes` where the condition is 1, and `no` where it is 0."""
    return no + condition * (yes - no)


def exact_quotient(a: int, b: int) -> int | None:
    """a / b, or None if that is not a whole number. Unlike a // b, it gives the Size a when it is multiplied by b."""
    if b == 0 or a % b != 0:
        return None
    a, b = _operand(a), _operand(b)
    return expressions.exact_quotient(a, b) if Size in (type(a), type(b)) else a // b


def loosely(size: int) -> int:
    """The size, for an axis that only a back end sees and that may become 0 or 1 without a new plan."""
    return expressions.loose_copy(settled(size)) if is_symbolic(size) else settled(size)


def as_axis(size: int) -> int:
    """The size as a tensor's shape has it: 0 and 1 are plain ints, under a guard."""
    size = settled(size)
    return size if type(size) is not Size or size.loose or size > 1 else fixed(size)


def identity(value: Any) -> Hashable:
    """A key for a nest of tuples and dataclasses that pins none of its Sizes. Without any, it is the value itself."""
    if type(value) is int:
        return value
    if type(value) is Size:
        size = settled(value)
        return Size, id(size) if type(size) is Size else (size,)
    parts = value if isinstance(value, tuple) else vars(value).values() if is_dataclass(value) else ()
    keys = [identity(part) for part in parts]
    return value if all(map(operator.is_, keys, parts)) else (type(value), *keys)


def _operand(number: int) -> int:
    """Expressions hold settled Sizes and Python's own ints. NumPy's have too few bits for their fingerprints."""
    if type(number) in (int, Size):
        return settled(number)
    return int(number) if isinstance(number, Integral) else number
