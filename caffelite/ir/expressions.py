"""The algebra behind `sizes`: how a Size is built from others, what is known of it, and when that takes a guard.

Three things are known of each Size, and hold at every shape that passes the guards so far: its bounds, its remainder
by some modulus, and which other Sizes it equals. A comparison that these decide records no guard.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from math import gcd
from numbers import Integral
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np

_PRIME = 2**127 - 1
_HUGE = 2**80  # beyond any size, and far below the prime
_LARGEST_VARIABLE = 2**31


class Operation(IntEnum):
    VARIABLE = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4  # rounding down. Dividing by 0 gives 0, since expressions are computed before guards are checked
    SMALLER = 5
    LARGER = 6
    BELOW = 7  # 1 if the first operand is less than the second, and else 0


ON_INTS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda a, b: a // b if b else 0,
    Operation.SMALLER: min,
    Operation.LARGER: max,
    Operation.BELOW: lambda a, b: int(a < b),
}


class Scope:
    """The variables of one trace, and the guards on them."""

    def __init__(self) -> None:
        self.variables: list[Size] = []
        self.guards: list[Size] = []
        """Sizes that must not be 0."""
        self.pinned: list[Size] = []
        self._sealed = False
        self._by_fingerprint: dict[int, Size] = {}
        self._atoms: dict[Hashable, int] = {}
        """The fingerprint of each `_atom`, by its operation and operands."""
        self._random = Random(0)
        self._numbers = itertools.count()

    def variable(self, value: int) -> int:
        """A size of at least 2. Sizes of 0 and 1 change what a graph looks like, so they stay plain ints."""
        size = Size(self, Operation.VARIABLE, (), value, self._random.getrandbits(126))
        size.least, size.most = 2, _LARGEST_VARIABLE
        self.variables.append(size)
        return size

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Guards are recorded in this block. After it, a question that they leave open is an error."""
        token = _recording.set(bool(self.variables))
        self._sealed = False
        try:
            yield
        finally:
            _recording.reset(token)
            self._sealed = True

    def _guard(self, condition: int) -> None:
        if type(condition) is not Size:
            return
        if self._sealed:
            raise RuntimeError("a plan's guards are complete, and do not decide this comparison of its sizes")
        self.guards.append(condition)


_recording = ContextVar("recording", default=False)


def _operator(build: Callable[[int, int], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. With a float or an array on the other side, the size is pinned."""

    def apply(a: Any, b: Any, other: Any) -> Any:
        if type(other) in (int, Size):
            a, b = settled(a), settled(b)
            return build(a, b) if Size in (type(a), type(b)) else plain(a, b)
        if isinstance(other, Integral):
            a, b = (int(x) if x is other else x for x in (a, b))
            return apply(a, b, 0)
        if isinstance(other, float | np.generic | np.ndarray | Sequence):
            return plain(*(x if x is other else int(x) for x in (a, b)))
        return NotImplemented

    return lambda self, other: apply(self, other, other), lambda self, other: apply(other, self, other)


def _pinning(plain: Callable[..., Any]) -> Any:
    return lambda self, *others: plain(int(self), *others)


if TYPE_CHECKING:
    _Int = int
else:
    _Int = object


class Size(_Int):
    """Equal polynomials are the very same Size, however they were written.

    They are found by a *fingerprint*: the expression's value, modulo a large prime, with a random number in place of
    each variable and of each part that is not a polynomial.
    """

    __array_priority__ = 1  # so NumPy leaves arithmetic with a Size to the Size
    __class__ = int  # type: ignore[assignment]

    def __init__(self, scope: Scope, operation: Operation, operands: tuple[int, ...], hint: int, fingerprint: int):
        self.scope, self.operation, self.operands, self.hint = scope, operation, operands, hint
        self.number = next(scope._numbers)
        """Its place in the order in which Sizes were made, and so greater than those of its operands."""
        self.fingerprint = fingerprint
        self.least, self.most = -_HUGE, _HUGE
        self.modulus, self.remainder = 1, 0
        """The Size is known to be the remainder plus a multiple of the modulus."""
        self.nonzero = False
        self.equal: int | None = None
        """An int or an older Size that a guard has found it equal to."""
        self.loose = False
        """Whether it may be 0 or 1 as an axis of a tensor, without a guard."""
        scope._by_fingerprint[fingerprint] = self

    __add__, __radd__ = _operator(lambda a, b: _sum(Operation.ADD, a, b), operator.add)
    __sub__, __rsub__ = _operator(lambda a, b: _sum(Operation.SUBTRACT, a, b), operator.sub)
    __mul__, __rmul__ = _operator(lambda a, b: _product(a, b), operator.mul)
    __floordiv__, __rfloordiv__ = _operator(lambda a, b: _quotient(a, b), operator.floordiv)
    __mod__, __rmod__ = _operator(lambda a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _operator(lambda a, b: (a // b, a % b), divmod)
    __lt__, __gt__ = _operator(lambda a, b: _is_less(a, b), operator.lt)
    __ge__, __le__ = _operator(lambda a, b: not _is_less(a, b), operator.ge)
    __eq__ = _operator(lambda a, b: _is_equal(a, b), operator.eq)[0]

    __hash__, __float__, __round__ = _pinning(hash), _pinning(float), _pinning(round)
    __truediv__, __pow__ = _pinning(operator.truediv), _pinning(pow)

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if type(settled(self)) is Size:
            self.scope.pinned.append(self)
            _is_equal(settled(self), self.hint)  # for its guard
        return self.hint

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(int(self), dtype)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __format__(self, specification: str) -> str:
        return format(self.hint if self.scope._sealed else int(self), specification)

    def __repr__(self) -> str:
        return format(self)

    def _within(self, least: int, most: int) -> int:
        """Take note of these bounds, and give the simplest form that the Size now has."""
        self.least, self.most = max(self.least, least), min(self.most, most)
        if self.least == self.most:
            self.equal = self.least
        return settled(self)


Integral.register(Size)


def settled(size: int) -> int:
    """The simplest form of a size, by what the guards have found equal."""
    while type(size) is Size and size.equal is not None:
        size = size.equal
    return size


def hint(size: int) -> int:
    """The value for the shape at hand. Nothing but speed may depend on it."""
    return size.hint if type(size) is Size else size


is_recording = _recording.get
"""Whether Sizes may be about."""


def needed_for(sizes: Sequence[int]) -> list[Size]:
    """The Sizes among these and all that they are computed from, operands first."""
    found: dict[int, Size] = {}
    stack = list(sizes)
    while stack:
        if type(size := stack.pop()) is Size and size.number not in found:
            found[size.number] = size
            stack += size.operands
    return [found[number] for number in sorted(found)]


# Building expressions. Operands are settled, and at least one is a Size unless a function says otherwise.


def _fingerprint(size: int) -> int:
    return size.fingerprint if type(size) is Size else size


def _bounds(size: int) -> tuple[int, int]:
    size = settled(size)
    return (size.least, size.most) if type(size) is Size else (size, size)


def _congruence(size: int) -> tuple[int, int]:
    """A modulus and a remainder. An int is its own remainder, by the modulus 0."""
    return (size.modulus, size.remainder) if type(size) is Size else (0, size)


def _scope(a: Any, b: Any) -> Scope:
    scope: Scope = (a if type(a) is Size else b).scope
    return scope


def _polynomial(operation: Operation, a: int, b: int, fingerprint: int, congruence: tuple[int, int] = (1, 0)) -> int:
    """The Size with this fingerprint, or the int if the variables have cancelled."""
    scope, fingerprint = _scope(a, b), (fingerprint + _HUGE) % _PRIME - _HUGE
    if fingerprint < _HUGE:
        return fingerprint
    size = scope._by_fingerprint.get(fingerprint)
    if size is None:
        size = Size(scope, operation, (a, b), ON_INTS[operation](hint(a), hint(b)), fingerprint)
        size.modulus, size.remainder = congruence
    return size


def _bounded(size: int, least: int, most: int) -> int:
    return size._within(least, most) if type(size) is Size else size


def _atom(operation: Operation, a: int, b: int) -> Size:
    """A Size that is no polynomial of its operands, and so gets a random fingerprint."""
    scope = _scope(a, b)
    key = operation, _fingerprint(a), _fingerprint(b)
    size = _polynomial(operation, a, b, scope._atoms.setdefault(key, scope._random.getrandbits(126)))
    assert isinstance(size, Size)
    return size


def _sum(operation: Operation, a: int, b: int) -> int:
    sign = 1 if operation is Operation.ADD else -1
    (m, r), (n, s) = _congruence(a), _congruence(b)
    total = _polynomial(operation, a, b, _fingerprint(a) + sign * _fingerprint(b), (gcd(m, n), r + sign * s))
    (least, most), terms = _bounds(a), [sign * bound for bound in _bounds(b)]
    return _bounded(total, least + min(terms), most + max(terms))


def _product(a: int, b: int) -> int:
    (m, r), (n, s) = _congruence(a), _congruence(b)
    congruence = gcd(m * n, m * s, n * r), r * s
    product = _polynomial(Operation.MULTIPLY, a, b, _fingerprint(a) * _fingerprint(b), congruence)
    corners = [x * y for x in _bounds(a) for y in _bounds(b)]
    return _bounded(product, min(corners), max(corners))


def _quotient(a: int, b: int) -> int:
    least, most = _bounds(a)
    if type(b) is Size:
        if not b.scope._sealed and b == 0:  # a layer's division must fail at the sizes where an int's would
            raise ZeroDivisionError("integer division or modulo by zero")
        return _atom(Operation.DIVIDE, a, b)._within(*((0, most) if least >= 0 and b.least >= 0 else (-_HUGE, _HUGE)))
    if b <= 0:
        return -a // -b if b else 1 // b
    modulus, remainder = _congruence(a)
    if modulus % b == 0:
        exact = (_fingerprint(a) - remainder % b) * pow(b, -1, _PRIME)
        quotient = _polynomial(Operation.DIVIDE, a, b, exact, (modulus // b, remainder // b))
    else:  # whole multiples of b are taken out, so that (n + 1) // 2 and (n - 1) // 2 + 1 are the same
        rest = a - remainder // b * b
        quotient = (_atom(Operation.DIVIDE, rest, b) if type(rest) is Size else rest // b) + remainder // b
    return _bounded(quotient, least // b, most // b)


def exact_quotient(a: int, b: int) -> int:
    """a / b as a polynomial's quotient, for when a guard has found that nothing remains."""
    return _polynomial(Operation.DIVIDE, a, b, _fingerprint(a) * pow(_fingerprint(b), -1, _PRIME))


def loose_copy(size: int) -> int:
    """Another Size with the same value, which is `loose`."""
    copy = _atom(Operation.ADD, size, 0)
    copy.loose = True
    return copy._within(*_bounds(size))


def below(a: int, b: int) -> int:
    """`a < b` as 1 or 0. Both may be ints."""
    least, most = _bounds(a - b)
    if most < 0 or least >= 0:
        return int(most < 0)
    return _atom(Operation.BELOW, a, b)._within(0, 1)


def extreme(operation: Operation, a: int, b: int) -> int:
    """The SMALLER or the LARGER one. Both may be ints."""
    pick = ON_INTS[operation]
    if Size not in (type(a), type(b)):
        return pick(a, b)
    least, most = _bounds(a - b)
    if least >= 0 or most <= 0:
        return a if (least >= 0) == (operation is Operation.LARGER) else b
    result = _atom(operation, a, b)
    for operand in a, b:  # later comparisons of the result with an operand then need no guard
        _bounded(operand - result, *((0, _HUGE) if operation is Operation.SMALLER else (-_HUGE, 0)))
    return result._within(*map(pick, _bounds(a), _bounds(b)))


# Comparing. Where what is known leaves the answer open, the hints decide, and a guard makes that known.


def _is_less(a: int, b: int) -> bool:
    difference = a - b
    least, most = _bounds(difference)
    if most < 0 or least >= 0:
        return most < 0
    less = hint(a) < hint(b)
    low, high, gap = (a, b, 1) if less else (b, a, 0)  # from now on, low + gap <= high
    _scope(a, b)._guard(below(low + gap - 1, high))
    _bounded(difference, *((-_HUGE, -1) if less else (0, _HUGE)))
    _bounded(high, _bounds(low)[0] + gap, _HUGE)
    _bounded(low, -_HUGE, _bounds(high)[1] - gap)
    return less


def _is_equal(a: int, b: int) -> bool:
    difference = a - b
    if type(difference) is not Size:
        return difference == 0
    if difference.nonzero or not difference.least <= 0 <= difference.most:
        return False
    if difference.hint:
        difference.scope._guard(difference)
        difference.nonzero = True
        return False
    difference.scope._guard(below(difference * difference, 1))
    difference.equal = 0
    older, newer = sorted([settled(a), settled(b)], key=lambda size: size.number if type(size) is Size else -1)
    if type(newer) is Size and newer is not older:
        newer.equal = _bounded(older, newer.least, newer.most)
    return True
