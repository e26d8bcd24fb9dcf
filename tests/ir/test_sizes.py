"""A Size acts as an int would, at every shape that passes its guards."""

import operator
import random

import numpy as np
import pytest

from caffelite.ir.expressions import Scope
from caffelite.ir.sizes import below, ceil_div, exact_quotient, hint, identity, larger, same, select, smaller
from caffelite.jit import Evaluator


def floor_divide(a, b):
    return a // b if b else a


def quotient_or_zero(a, b):
    return exact_quotient(a, b) or 0


STEPS = [
    *[operator.add, operator.sub, operator.mul] * 3,
    floor_divide,
    quotient_or_zero,
    smaller,
    larger,
    below,
    min,
    max,
    lambda a, b: smaller(a, np.int64(7)) + larger(np.int32(5), b) + below(a, np.int64(6)),
    lambda a, b: a // 2,
    lambda a, b: ceil_div(a, 3),
    lambda a, b: a % 4,
    lambda a, b: a // -3,
    lambda a, b: -a,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: a if a >= b else 2 * b,
    lambda a, b: select(below(a, 9), a, b),
]


def program(seed, variables):
    """Random arithmetic and branches. It gives every value that it computes."""
    draw, values = random.Random(seed), list(variables)
    for _ in range(draw.randint(2, 12)):
        a, b = (draw.choice([*values, *values, draw.randint(-4, 8)]) for _ in range(2))
        values.append(draw.choice(STEPS)(a, b))
    return values


@pytest.mark.parametrize("batch", range(4))
def test_any_program_gives_what_it_would_with_ints(batch):
    draw, served = random.Random(batch), 0
    for seed in range(200 * batch, 200 * batch + 200):
        scope, first = Scope(), (draw.randint(2, 9), draw.randint(2, 9))
        with scope.recording():
            sizes = program(seed, map(scope.variable, first))
        assert list(map(hint, sizes)) == program(seed, first)
        evaluate = Evaluator(sizes, scope.guards)
        assert evaluate(first) is not None
        for variables in ((draw.randint(2, 12), draw.randint(2, 12)) for _ in range(20)):
            if (values := evaluate(variables)) is not None:
                served += 1
                assert list(values[: len(sizes)]) == program(seed, variables), (seed, variables)
    assert served > 2000


def test_equal_expressions_are_the_same_without_a_guard():
    scope = Scope()
    h, w = scope.variable(9), scope.variable(9)
    assert same((h + 1) * (w - 1), h * w - h + w - 1)
    assert same((h + 2 - 3) // 2 + 1, ceil_div(h, 2))
    assert same(64 * h * w // 16, 4 * w * h)
    assert same(smaller(h, larger(h, w)), h)
    assert type(h + 3 - h) is int and h > 1 and h * w != 0
    assert not same(h, w) and not scope.guards


@pytest.mark.parametrize(
    "use", [range, float, hash, np.arange, np.zeros, np.sqrt, lambda n: n / 2, lambda n: [0] * n, lambda n: n in {5}]
)
def test_what_needs_an_int_pins_it(use):
    scope = Scope()
    size = scope.variable(4)
    assert np.array_equal(use(size), use(4))
    evaluate = Evaluator([], scope.guards)
    assert scope.pinned and evaluate((4,)) is not None and evaluate((5,)) is None


def test_dividing_by_a_size_fails_where_dividing_by_an_int_would():
    scope = Scope()
    h, w = scope.variable(6), scope.variable(4)
    evaluate = Evaluator([100 // (h - 4)], scope.guards)
    assert evaluate((5, 4))[0] == 100 and evaluate((4, 4)) is None
    with pytest.raises(ZeroDivisionError):
        100 % (w - 4)


def test_a_key_pins_nothing():
    scope = Scope()
    h, w = scope.variable(4), scope.variable(4)
    assert len({identity((1, h + 1)), identity((1, 1 + h)), identity((1, w + 1)), identity((1, 5))}) == 3
    assert not scope.guards


def test_a_question_after_the_trace_is_an_error():
    scope = Scope()
    size = scope.variable(4)
    with scope.recording():
        assert size < 10
    assert size < 11
    with pytest.raises(RuntimeError, match="guards are complete"):
        bool(size < 5)


def test_an_overflow_fails_like_a_guard():
    size = Scope().variable(2)
    evaluate = Evaluator([size * size * size])
    assert evaluate((2**20,))[0] == 2**60 and evaluate((2**22,)) is None
