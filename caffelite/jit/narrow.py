"""Converting vectors to and from narrow types. Arithmetic is always on Vec: a load widens and a store narrows."""

from caffelite.ir.dtypes import BF16, F16, FLOAT, DType
from caffelite.jit.ir import code
from caffelite.jit.simd import Bits, Vec, copysign, lane_count, maximum, minimum

_ROUNDER = 1.5 * 2**23  # adding this rounds a small float to a whole number, left in the low bits
_LLVM = {BF16: "bfloat", F16: "half"}


def stored_as(dtype: DType) -> str:
    """The LLVM type in memory."""
    return Vec.element() if dtype == FLOAT else f"i{8 * dtype.itemsize}"


def nearest(dtype: DType, x: Vec) -> Vec:
    """The nearest value of this type, with ties to even. Integers saturate."""
    if dtype.limits:
        low, high = dtype.limits
        rounded = minimum(maximum(float(low), x), float(high)) + (_ROUNDER + dtype.bias)
        return widen(dtype, _cast("trunc", rounded.bits().name, "i32", stored_as(dtype)))
    return widen(dtype, narrow(dtype, x))


def narrow(dtype: DType, x: Vec) -> str:
    """The name of a vector of the type in memory. An integer must be whole and within its limits."""
    if dtype == FLOAT:
        return x.name
    if dtype in code().target.converts:
        half = _LLVM[dtype]
        return _cast("bitcast", _cast("fptrunc", x.name, "float", half), half, stored_as(dtype))
    if dtype.limits:  # any 24 bits fit a float, so LLVM cancels this against the conversion in `widen`
        whole = Bits(_cast("sext", _cast("fptosi", x.name, "float", "i24"), "i24", "i32"))
        return _cast("trunc", (whole + dtype.bias).name, "i32", stored_as(dtype))
    bits = _to_bf16(x) if dtype == BF16 else _to_f16(x)
    return _cast("trunc", bits.name, "i32", stored_as(dtype))


def widen(dtype: DType, raw: str) -> Vec:
    if dtype == FLOAT:
        return Vec(raw)
    if dtype in code().target.converts:
        half = _LLVM[dtype]
        return Vec(_cast("fpext", _cast("bitcast", raw, stored_as(dtype), half), half, "float"))
    signed = dtype.limits is not None and dtype.limits[0] + dtype.bias < 0
    bits = Bits(_cast("sext" if signed else "zext", raw, stored_as(dtype), "i32"))
    if dtype.limits:
        return (bits - dtype.bias).to_float()
    return (bits << 16).reinterpret() if dtype == BF16 else _from_f16(bits)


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


def dot(dtype: DType, x: Vec, w: Vec, total: Vec) -> Vec:
    """`total` plus, in each lane, the products of the narrow numbers that fill that lane of x and of w.

    For bytes, x is unsigned, w is signed, and the bits of the total are an integer's. See `Target.dots`.
    """
    bits = code().target.bits
    if dtype == BF16:
        pairs = f"<{2 * lane_count()} x {_LLVM[dtype]}>"
        sides = (f"{pairs} {code().compute(f'bitcast {side} to {pairs}')}" for side in (x, w))
        return Vec(code().compute(code().intrinsic(f"x86.avx512bf16.dpbf16ps.{bits}", total.type, total, *sides)))
    words = total.bits(), x.bits(), w.bits()  # LLVM 20 takes the bytes only as words, and later ones either way
    return Bits(code().compute(code().intrinsic(f"x86.avx512.vpdpbusd.{bits}", words[0].type, *words))).reinterpret()
