import numpy as np
import pytest

from caffelite.testing import EXACT, Tolerance, assert_close


@pytest.mark.parametrize(
    ("tolerance", "allowed"),
    [(Tolerance(absolute=0.5), 0.5), (Tolerance(relative=0.5), 1), (Tolerance(of_peak=0.5), 4), (EXACT, 0)],
)
def test_each_part_of_a_tolerance(tolerance, allowed):
    assert_close([2 + allowed, -8, np.inf], [2, -8, np.inf], tolerance)
    with pytest.raises(AssertionError, match="1 of 3 elements"):
        assert_close([2.01 + allowed, -8, np.inf], [2, -8, np.inf], tolerance)


@pytest.mark.parametrize(
    ("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (np.inf, 1), (1, np.inf), (np.inf, -np.inf)]
)
def test_no_tolerance_excuses_what_is_not_finite(actual, expected):
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        assert_close(actual, expected, Tolerance(absolute=np.inf))


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"conv has shape \(1,\), but \(\) is expected"):
        assert_close([1], 1, EXACT, "conv")


def test_a_failure_shows_the_worst_places_first():
    with pytest.raises(AssertionError, match="7 of 8 elements") as caught:
        assert_close([[0, 1, 9, 2], [np.nan, 3, 4, 5]], np.zeros((2, 4)), EXACT)
    lines = str(caught.value).splitlines()
    assert lines[1:3] == ["  at [1, 0]: nan, expected 0", "  at [0, 2]: 9, expected 0"]
    assert len(lines) == 6
