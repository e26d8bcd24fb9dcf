"""Exponentials, logarithms and powers of vectors, good to a few units in the last place, and at the extremes."""

import math
from collections.abc import Sequence

from caffelite.jit.simd import Bits, Vec, copysign, fma, maximum, minimum, sqrt

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this rounds a small float to a whole number, left in the low bits
_ONE = 0x3F800000  # the bits of 1.0
_SQRT_HALF = 0x3F3504F3


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    result = Vec.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _split_exp(x: Vec) -> tuple[Bits, Vec]:
    """Whole n and small q such that exp(x) = 2^n (1 + q)."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    q = fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
    return rounded.bits() - Vec.of(_ROUNDER).bits(), q


def _two_to(n: Bits) -> Vec:
    return ((n << 23) + _ONE).reinterpret()


def exp(x: Vec) -> Vec:
    n, q = _split_exp(minimum(maximum(x, -105.0), 89.0))
    half = ((n + 256) >> 1) - 128  # 2^n itself may be out of range where the result is not
    return (q + 1.0) * _two_to(half) * _two_to(n - half)


def tanh(x: Vec) -> Vec:
    n, q = _split_exp(minimum(abs(x), 10.0) * 2.0)
    growth = fma(_two_to(n), q, _two_to(n) - 1.0)  # exp(2|x|) - 1, which does not cancel near 0
    return copysign(growth / (growth + 2.0), x)


def sigmoid(x: Vec) -> Vec:
    return 1.0 / (exp(-x) + 1.0)


def log(x: Vec) -> Vec:
    """With x = 2^n m and m near 1, log x = n log 2 + 2 atanh((m - 1) / (m + 1))."""
    subnormal = x < 2.0**-126
    shifted = subnormal.select(x * 2.0**24, x).bits() + (_ONE - _SQRT_HALF)
    n = (shifted >> 23).to_float() - subnormal.select(127.0 + 24, 127.0)
    m = ((shifted & 0x7FFFFF) + _SQRT_HALF).reinterpret()
    s = (m - 1.0) / (m + 1.0)
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)])))
    special = x.equals(0.0).select(-math.inf, (x > 0.0).select(math.inf, math.nan))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def truncate(x: Vec) -> Vec:
    """The whole part of x."""
    size = abs(x)
    nearest = size + 2.0**23 - 2.0**23
    return (size < 2.0**23).select(copysign((nearest > size).select(nearest - 1.0, nearest), x), x)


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
