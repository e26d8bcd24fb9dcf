"""Vectors in a kernel, each as wide as the target's registers: of floats, of conditions and of bits."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from caffelite.ir.dtypes import F32, F64, DType
from caffelite.jit.ir import code
from caffelite.jit.scalars import Bool, Index, Int, Traced


def lane_count() -> int:
    return code().target.lanes


class _Vector(Traced):
    elements: ClassVar[dict[DType, str]]
    """A lane's LLVM type, for each dtype that a kernel may compute in."""

    @classmethod
    def element(cls) -> str:
        return cls.elements[code().target.dtype]

    @property
    def type(self) -> str:  # type: ignore[override]
        return f"<{lane_count()} x {self.element()}>"

    @classmethod
    def _splat(cls, scalar: str) -> str:
        blank = cls("poison")
        first = cls(code().compute(f"insertelement {blank}, {cls.element()} {scalar}, i32 0"))
        return code().compute(f"shufflevector {first}, {blank}, {_picks([0] * lane_count())}")


def _picks(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


class Mask(_Vector):
    """A condition for each lane."""

    elements: ClassVar = {F32: "i1", F64: "i1"}

    @staticmethod
    def of(condition: Bool) -> Mask:
        return Mask(Mask._splat(condition.name))

    @staticmethod
    def first(count: Index) -> Mask:
        return Bits.lane_numbers().less_than(Bits.of(count))

    def __and__(self, other: Mask) -> Mask:
        return self._binary("and", other)

    def __invert__(self) -> Mask:
        return self._binary("xor", Mask.of(Bool("true")))

    def as_word(self) -> Int:
        """A bit for each lane, from the lowest up."""
        bits = code().compute(f"bitcast {self} to i{lane_count()}")
        return Int(code().compute(f"zext i{lane_count()} {bits} to i64"))

    def any(self) -> Bool:
        return ~self.as_word().equals(0)

    def select(self, yes: Real, no: Real) -> Vec:
        return Vec(code().compute(f"select {self}, {Vec.of(yes)}, {Vec.of(no)}"))


def _bitwise(instruction: str) -> Callable[[Bits, Bits | Index], Bits]:
    return lambda self, other: self._binary(instruction, Bits.of(other))


class Bits(_Vector):
    """An integer as wide as a float in each lane. Arithmetic wraps, and `>>` shifts zeros in."""

    elements: ClassVar = {F32: "i32", F64: "i64"}

    @staticmethod
    def of(value: Bits | Index) -> Bits:
        if isinstance(value, Bits):
            return value
        whole = Int.of(value)
        return Bits(Bits._splat(whole.name if code().target.dtype == F64 else code().compute(f"trunc {whole} to i32")))

    @staticmethod
    def listing(numbers: Sequence[int]) -> Bits:
        return Bits(f"<{', '.join(f'{Bits.element()} {number}' for number in numbers)}>")

    @staticmethod
    def lane_numbers() -> Bits:
        return Bits.listing(range(lane_count()))

    __add__ = _bitwise("add")
    __sub__ = _bitwise("sub")
    __mul__ = _bitwise("mul")
    __and__ = _bitwise("and")
    __or__ = _bitwise("or")
    __xor__ = _bitwise("xor")
    __lshift__ = _bitwise("shl")
    __rshift__ = _bitwise("lshr")

    def maximum(self, other: Bits) -> Bits:
        """The greater of each pair, as unsigned numbers."""
        overload = f"umax.v{lane_count()}{self.element()}"
        return Bits(code().compute(code().intrinsic(overload, self.type, self, other)))

    def less_than(self, other: Bits) -> Mask:
        return Mask(code().compute(f"icmp slt {self}, {other.name}"))

    def to_float(self) -> Vec:
        return Vec(code().compute(f"sitofp {self} to {Vec('').type}"))

    def reinterpret(self) -> Vec:
        return Vec(code().compute(f"bitcast {self} to {Vec('').type}"))


def _arithmetic(instruction: str) -> tuple[Callable[[Vec, Real], Vec], Callable[[Vec, Real], Vec]]:
    return (
        lambda self, other: self._binary(instruction, Vec.of(other)),
        lambda self, other: Vec.of(other)._binary(instruction, self),
    )


def _comparison(predicate: str) -> Callable[[Vec, Real], Mask]:
    return lambda self, other: Mask(code().compute(f"fcmp {predicate} {self}, {Vec.of(other).name}"))


class Vec(_Vector):
    """A float in each lane.

    Every operation rounds as written: only `fma` fuses. So a formula gives the same bits in whichever kernel it runs.
    """

    elements: ClassVar = {F32: "float", F64: "double"}

    @staticmethod
    def of(value: Real) -> Vec:
        if isinstance(value, Vec):
            return value
        with np.errstate(over="ignore"):
            rounded = value if code().target.dtype == F64 else np.float32(value)
        return Vec(f"splat ({Vec.element()} 0x{struct.pack('>d', rounded).hex()})")

    @staticmethod
    def splat(scalar: str) -> Vec:
        return Vec(Vec._splat(scalar))

    __add__, __radd__ = _arithmetic("fadd")
    __sub__, __rsub__ = _arithmetic("fsub")
    __mul__, __rmul__ = _arithmetic("fmul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv")
    __lt__ = _comparison("olt")
    __le__ = _comparison("ole")
    __gt__ = _comparison("ogt")
    __ge__ = _comparison("oge")
    equals = _comparison("oeq")
    differs = _comparison("une")

    def __neg__(self) -> Vec:
        return Vec(code().compute(f"fneg {self}"))

    def __abs__(self) -> Vec:
        return _intrinsic("fabs", self)

    def bits(self) -> Bits:
        return Bits(code().compute(f"bitcast {self} to {Bits('').type}"))

    def first_as_index(self) -> Int:
        """The whole part of lane 0. It saturates, and is 0 for NaN and for what is negative."""
        value = f"{self.element()} {code().compute(f'extractelement {self}, i32 0')}"
        whole = code().compute(code().intrinsic(f"fptoui.sat.i32.{code().target.dtype.name}", "i32", value))
        return Int(code().compute(f"zext i32 {whole} to i64"))

    def shuffle(self, other: Vec, lanes: Sequence[int]) -> Vec:
        """The given lanes of this vector followed by `other`."""
        return Vec(code().compute(f"shufflevector {self}, {other}, {_picks(lanes)}"))


Real: TypeAlias = Vec | float


def _intrinsic(name: str, *arguments: Real) -> Vec:
    overload = f"{name}.v{lane_count()}{code().target.dtype.name}"
    return Vec(code().compute(code().intrinsic(overload, Vec("").type, *map(Vec.of, arguments))))


def fma(a: Real, b: Real, c: Real) -> Vec:
    """a * b + c, in one instruction where the target has it."""
    return _intrinsic("fmuladd", a, b, c)


def sqrt(x: Real) -> Vec:
    return _intrinsic("sqrt", x)


def copysign(magnitude: Real, sign: Real) -> Vec:
    return _intrinsic("copysign", magnitude, sign)


def maximum(a: Real, b: Real) -> Vec:
    """As C++'s std::max, `a` unless `b` is greater: a NaN stays in `a` and loses in `b`."""
    return (Vec.of(a) < b).select(b, a)


def minimum(a: Real, b: Real) -> Vec:
    """`a` unless `b` is less."""
    return (Vec.of(b) < a).select(b, a)


def across_lanes(combine: Callable[[Vec, Vec], Vec], x: Vec) -> Vec:
    """All lanes of x combined, in every lane."""
    distance = lane_count()
    while distance := distance // 2:
        x = combine(x, x.shuffle(x, [lane ^ distance for lane in range(lane_count())]))
    return x


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """The columns of a power of two of vectors, end to end: those of a square fill a vector each.

    Each round interleaves the first half of the rows with the second.
    """
    lanes, half = lane_count(), len(rows) // 2
    low = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [lane + lanes // 2 for lane in low]
    for _ in range(len(rows).bit_length() - 1):
        rows = [a.shuffle(b, part) for a, b in zip(rows[:half], rows[half:], strict=True) for part in (low, high)]
    return list(rows)
