"""Exponentials, logarithms and powers of vectors, good to a few units in the last place, and at the extremes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from caffelite.ir.dtypes import F64
from caffelite.jit.ir import code
from caffelite.jit.simd import Bits, Vec, copysign, fma, maximum, minimum, sqrt

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = -2.121944400546905827679e-4  # the rest of log 2


class _Format(NamedTuple):
    """A floating-point format, and how many terms of each series reach its precision."""

    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int

    @staticmethod
    def current() -> "_Format":
        return _Format(52, 1023, 13, 11) if code().target.dtype == F64 else _Format(23, 127, 7, 5)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    result = Vec.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _reduced(x: Vec) -> tuple[Bits, Vec]:
    """Whole n and small r such that x = n log 2 + r."""
    rounder = 1.5 * 2 ** _Format.current().mantissa  # adding this rounds to a whole number, left in the low bits
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    return rounded.bits() - Vec.of(rounder).bits(), fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _exp_series() -> list[float]:
    return [1 / math.factorial(k) for k in range(_Format.current().exp_terms + 1)]


def _split_exp(x: Vec) -> tuple[Bits, Vec]:
    """Whole n and small q such that exp(x) = 2^n (1 + q)."""
    n, r = _reduced(x)
    return n, fma(r * r, _polynomial(r, _exp_series()[2:]), r)


def _two_to(n: Bits) -> Vec:
    return ((n << _Format.current().mantissa) + Vec.of(1.0).bits()).reinterpret()


def exp(x: Vec) -> Vec:
    mantissa, bias, *_ = _Format.current()
    n, q = _split_exp(minimum(maximum(x, -(bias + mantissa + 1.5) * math.log(2)), (bias + 1.4) * math.log(2)))
    half = ((n + 4096) >> 1) - 2048  # 2^n itself may be out of range where the result is not
    return (q + 1.0) * _two_to(half) * _two_to(n - half)


def tanh(x: Vec) -> Vec:
    n, q = _split_exp(minimum(abs(x), 20.0) * 2.0)
    growth = fma(_two_to(n), q, _two_to(n) - 1.0)  # exp(2|x|) - 1, which does not cancel near 0
    return copysign(growth / (growth + 2.0), x)


def sigmoid(x: Vec) -> Vec:
    """It needs less of an exponential than `exp` gives: a tiny one is lost beside 1, and a huge one may be infinite."""
    mantissa, bias, *_ = _Format.current()
    n, r = _reduced(minimum(maximum(-x, -(mantissa + 3) * math.log(2)), (bias + 1) * math.log(2)))
    return 1.0 / fma(_two_to(n), _polynomial(r, _exp_series()), 1.0)


def log(x: Vec) -> Vec:
    """With x = 2^n m and m near 1, log x = n log 2 + 2 atanh((m - 1) / (m + 1))."""
    mantissa, bias, _, terms = _Format.current()
    subnormal, least = x < 2.0 ** (1 - bias), Vec.of(math.sqrt(0.5)).bits()
    shifted = subnormal.select(x * 2.0**mantissa, x).bits() + (Vec.of(1.0).bits() - least)
    n = (shifted >> mantissa).to_float() - subnormal.select(float(bias + mantissa), float(bias))
    m = ((shifted & (2**mantissa - 1)) + least).reinterpret()
    s = (m - 1.0) / (m + 1.0)
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, s * _polynomial(s * s, [2 / k for k in range(1, 2 * terms, 2)])))
    special = x.equals(0.0).select(-math.inf, (x > 0.0).select(math.inf, math.nan))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def truncate(x: Vec) -> Vec:
    """The whole part of x."""
    size, whole = abs(x), 2.0 ** _Format.current().mantissa  # from there on, every float is
    nearest = size + whole - whole
    return (size < whole).select(copysign((nearest > size).select(nearest - 1.0, nearest), x), x)


def power(x: Vec, exponent: float) -> Vec:
    """x to a fixed power, by products and square roots where it is a multiple of a quarter."""
    if exponent == 0:
        return Vec.of(1.0)
    if not (4.0 * exponent).is_integer():
        return exp(log(x) * exponent)
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    if exponent == 1:
        return x
    if exponent < 1:
        return power(sqrt(x), 2 * exponent)
    if exponent % 2 == 0:
        return power(x * x, exponent / 2)
    return x * power(x, exponent - 1)
