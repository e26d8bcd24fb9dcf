"""Integers, conditions and pointers in a kernel. Arithmetic on them emits code.

Wherever an `Index` is taken, a Python int will do and is folded while tracing. So the same lines serve a size that is
fixed in the kernel and one that arrives at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self, TypeAlias, TypeVar

from caffelite.jit.ir import code


class Traced:
    """A value that exists only when the kernel runs."""

    __slots__ = ("name",)
    type: str

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known while tracing: use `when` or `select`, not `if`")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a traced value is not known while tracing: use `equals`, not `==` or `!=`")

    def _binary(self, instruction: str, other: Self) -> Self:
        return type(self)(code().compute(f"{instruction} {self}, {other.name}"))


T = TypeVar("T", bound=Traced)


class Bool(Traced):
    type = "i1"

    def __and__(self, other: Bool) -> Bool:
        return self._binary("and", other)

    def __or__(self, other: Bool) -> Bool:
        return self._binary("or", other)

    def __invert__(self) -> Bool:
        return self._binary("xor", Bool("true"))

    def select(self, yes: T, no: T) -> T:
        return type(yes)(code().compute(f"select {self}, {yes}, {no}"))


def _operator(instruction: str, neutral: int | None = None) -> Callable[[Int, Index], Int]:
    def apply(self: Int, other: Index) -> Int:
        return self if isinstance(other, int) and other == neutral else self._binary(instruction, Int.of(other))

    return apply


def _comparison(predicate: str) -> Callable[[Int, Index], Bool]:
    return lambda self, other: Bool(code().compute(f"icmp {predicate} {self}, {Int.of(other).name}"))


class Int(Traced):
    """A 64-bit integer. Division is for numbers that are not negative."""

    type = "i64"

    @staticmethod
    def of(value: Index) -> Int:
        return value if isinstance(value, Int) else Int(str(int(value)))

    __add__ = __radd__ = _operator("add", neutral=0)
    __sub__ = _operator("sub", neutral=0)
    __mul__ = __rmul__ = _operator("mul", neutral=1)
    __floordiv__ = _operator("udiv", neutral=1)
    __and__ = _operator("and")
    __mod__ = _operator("urem")
    __lt__ = _comparison("slt")
    __le__ = _comparison("sle")
    __gt__ = _comparison("sgt")
    __ge__ = _comparison("sge")
    equals = _comparison("eq")
    within = _comparison("ult")
    """Whether 0 <= self < other."""

    def count_ones(self) -> Int:
        return Int(code().compute(code().intrinsic("ctpop.i64", "i64", self)))

    def overflows_times(self, other: Int) -> Bool:
        outcome = code().compute(code().intrinsic("smul.with.overflow.i64", "{i64, i1}", self, other))
        return Bool(code().compute(f"extractvalue {{i64, i1}} {outcome}, 1"))

    def __rfloordiv__(self, other: int) -> Int:
        return Int.of(other) // self

    def __rsub__(self, other: int) -> Int:
        return Int.of(other) - self


Index: TypeAlias = Int | int


class Pointer(Traced):
    type = "ptr"

    def advanced(self, count: Index, element: str) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        return Pointer(code().compute(f"getelementptr {element}, {self}, {Int.of(count)}"))


def least(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return (Int.of(a) < b).select(Int.of(a), Int.of(b))


def unravel(index: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The coordinates of the element at `index` in row-major order."""
    coordinates: list[Index] = []
    for size in reversed(shape[1:]):
        quotient = Int.of(index) // size
        coordinates.append(index - quotient * size)
        index = quotient
    return (index, *reversed(coordinates))[: len(shape)]
