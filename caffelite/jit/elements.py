"""The narrow types that numbers can be stored in. Arithmetic is always on Vec: a load widens and a store narrows."""

from __future__ import annotations

from typing import NamedTuple

from caffelite.jit.ir import code
from caffelite.jit.simd import Bits, Vec, copysign, lane_count, maximum, minimum

_ROUNDER = 1.5 * 2**23  # adding this rounds a small float to a whole number, left in the low bits


class Element(NamedTuple):
    name: str
    size: int
    """In bytes."""
    limits: tuple[int, int] | None = None
    """The least and the greatest value, if it is an integer."""
    bias: int = 0
    """What is added to an integer in memory."""

    @property
    def type(self) -> str:
        return f"i{8 * self.size}"

    def nearest(self, x: Vec) -> Vec:
        """The nearest value of this type, with ties to even. Integers saturate."""
        if self.limits:
            return minimum(maximum(float(self.limits[0]), x), float(self.limits[1])) + _ROUNDER - _ROUNDER
        return self.widen(self.narrow(x))

    def narrow(self, x: Vec) -> str:
        """The name of a vector of `type`. An integer must be within its limits."""
        if self.name in code().target.converts:
            return _cast("bitcast", _cast("fptrunc", x.name, "float", _LLVM[self.name]), _LLVM[self.name], self.type)
        bits = (x + (_ROUNDER + self.bias)).bits() if self.limits else _to_bf16(x) if self == BF16 else _to_f16(x)
        return _cast("trunc", bits.name, "i32", self.type)

    def widen(self, raw: str) -> Vec:
        if self.name in code().target.converts:
            return Vec(_cast("fpext", _cast("bitcast", raw, self.type, _LLVM[self.name]), _LLVM[self.name], "float"))
        signed = self.limits is not None and self.limits[0] + self.bias < 0
        bits = Bits(_cast("sext" if signed else "zext", raw, self.type, "i32"))
        if self.limits:
            return (bits - self.bias).to_float()
        return (bits << 16).reinterpret() if self == BF16 else _from_f16(bits)


BF16, F16 = Element("bf16", 2), Element("f16", 2)
UINT8, INT8, INT16 = (
    Element("uint8", 1, (0, 255)),
    Element("int8", 1, (-128, 127)),
    Element("int16", 2, (-32768, 32767)),
)
BIASED8 = Element("biased8", 1, (-128, 127), bias=128)
"""A signed byte that is unsigned in memory, as the instructions for 8-bit products want one of their sides."""
ELEMENTS = BF16, F16, UINT8, INT8, INT16, BIASED8

_LLVM = {"bf16": "bfloat", "f16": "half"}


def _cast(instruction: str, name: str, old: str, new: str) -> str:
    return code().compute(f"{instruction} <{lane_count()} x {old}> {name} to <{lane_count()} x {new}>")


def _to_bf16(x: Vec) -> Bits:
    bits = x.equals(x).select(x, float("nan")).bits()  # a NaN with a full mantissa would carry into the sign
    return (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16


def _to_f16(x: Vec) -> Bits:
    """Adding a power of two that is 2^13 times larger rounds to the 11 bits that a half has."""
    size = minimum(abs(x), 65536.0)
    rounder = (maximum(size, 2.0**-14).bits() & 0x7F800000).reinterpret() * 2.0**13
    magnitude = x.equals(x).select((size + rounder - rounder) * 2.0**-112, (Bits.of(0x7E00) << 13).reinterpret())
    return (magnitude.bits() >> 13) | ((x.bits() >> 16) & 0x8000)


def _from_f16(bits: Bits) -> Vec:
    size = ((bits & 0x7FFF) << 13).reinterpret() * 2.0**112
    return copysign((size < 65536.0).select(size, (size.bits() | 0x7F800000).reinterpret()), (bits << 16).reinterpret())


def dot(element: Element, x: Vec, w: Vec, total: Vec) -> Vec:
    """`total` plus, in each lane, the products of the narrow numbers that fill that lane of x and of w.

    For bytes, x is unsigned, w is signed, and the bits of the total are an integer's. See `Target.dots`.
    """
    bits = code().target.bits
    if element == BF16:
        pairs = f"<{2 * lane_count()} x {_LLVM[element.name]}>"
        sides = (f"{pairs} {code().compute(f'bitcast {side} to {pairs}')}" for side in (x, w))
        return Vec(code().compute(code().intrinsic(f"x86.avx512bf16.dpbf16ps.{bits}", total.type, total, *sides)))
    words = total.bits(), x.bits(), w.bits()  # LLVM 20 takes the bytes only as words, and later ones either way
    return Bits(code().compute(code().intrinsic(f"x86.avx512.vpdpbusd.{bits}", words[0].type, *words))).reinterpret()
