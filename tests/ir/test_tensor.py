"""What a tensor does is what NumPy does, and the rest is an error."""

import numpy as np
import pytest

from caffelite.engine import full, gradients, rearrange, where
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.ops.pointwise import apply
from caffelite.jit import Int
from tests.engine.running import evaluate, with_gradients

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) % 7

AS_IN_NUMPY = [
    "x == 3", "x != 3", "3 == x", "x == x[:1]", "x * (x != 0)", "x * np.arange(4)", "np.float32(2) * x",
    "x[1]", "x[-1]", "x[:, 2]", "x[..., 0]", "x[1, 2, 3]", "x[np.int64(1), ::-2]", "x[None, 0, ..., None]", "x[:, 5:]",
    "x.sum(1)", "x.sum(axis=-1)", "x.max(0)", "x.min(2, keepdims=True)", "x.mean(1)", "x.sum((0, 2), keepdims=False)",
    "x.reshape(-1)", "x.reshape(4, -1)", "x.reshape((-1, 2))", "x.transpose()", "x.transpose((0, -1, 1))",
    "sum(x)", "x * len(x)",
]  # fmt: skip


@pytest.mark.parametrize("text", AS_IN_NUMPY)
def test_as_in_numpy(text):
    function = eval(f"lambda x: {text}")
    actual, expected = evaluate(function, X), np.asarray(function(X), np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_a_list_of_axes_stays():
    np.testing.assert_array_equal(evaluate(lambda x: x.sum([1]), X), X.sum(1, keepdims=True), strict=True)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        *((text, ShapeError) for text in ["x[2]", "x[0, 0, 0, 0]", "x[..., ...]", "x.sum(3)", "x.transpose(0, 0, 1)"]),
        *((text, ShapeError) for text in ["x.reshape(5, -1)", "x.reshape(-1, -1)", "x.reshape(-2, -12)"]),
        *((text, TypeError) for text in ["x[[0, 1]]", "x[x > 0]", "x[True]", "x[0.0]", "x ** x", "x % 2", "x == None"]),
        *((text, TypeError) for text in ["x if x == 0 else -x", "0 < x < 1", "np.exp(x)", "np.asarray(x)", "3 in x"]),
    ],
)
def test_the_rest_is_an_error(text, error):
    with pytest.raises(error):
        evaluate(eval(f"lambda x: {text}"), X)


def test_the_gradient_through_an_index_and_a_comparison():
    _, dx = evaluate(with_gradients(lambda x: where(x == 3, 0, x)[1].sum(0)), np.ones(4), X)
    np.testing.assert_array_equal(dx, (X != 3) * np.float32([0, 1])[:, None, None])


def test_a_function_without_a_gradient_is_an_error():
    with pytest.raises(DefinitionError, match="'binade' has no gradient"):
        evaluate(lambda x: gradients([apply("binade", x)], [x], [x]), X)


def test_a_traced_integer_does_not_pass_for_unequal():
    with pytest.raises(TypeError, match="equals"):
        _ = Int("%n") != 1


def test_axes_are_rearranged_by_name():
    x = np.arange(2 * 12 * 3).reshape(2, 12, 3)
    y = evaluate(lambda x: rearrange(x, "n (c a) w -> c (w a) n", a=4), x)
    np.testing.assert_array_equal(y, x.reshape(2, 3, 4, 3).transpose(1, 3, 2, 0).reshape(3, 12, 2))


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("n c -> c n", ShapeError, "does not have the axes"),
        ("n (c a) w -> n c a w", ShapeError, "length 12 cannot be split"),
        ("n (c b) w -> n c b w", ShapeError, "length 12 cannot be split"),
        ("n c w -> n c", ValueError, "each name once"),
    ],
)
def test_a_pattern_that_does_not_fit_is_an_error(pattern, error, message):
    with pytest.raises(error, match=message):
        rearrange(full((2, 12, 3), 0), pattern, a=5)
