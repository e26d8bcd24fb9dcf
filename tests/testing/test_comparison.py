import numpy as np
import pytest

from caffelite.testing import EXACT, Tolerance, assert_close, difference


@pytest.mark.parametrize(
    ("tolerance", "allowed"),
    [(Tolerance(absolute=0.5), 0.5), (Tolerance(relative=0.5), 1), (Tolerance(of_peak=0.5), 4), (EXACT, 0)],
)
def test_each_part_of_a_tolerance(tolerance, allowed):
    assert_close([2 + allowed, -8, np.inf], [2, -8, np.inf], tolerance, infinities=True)
    with pytest.raises(AssertionError, match="1 of 3 elements"):
        assert_close([2.01 + allowed, -8, np.inf], [2, -8, np.inf], tolerance, infinities=True)


@pytest.mark.parametrize(
    ("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (np.inf, 1), (1, np.inf), (np.inf, -np.inf)]
)
@pytest.mark.parametrize("infinities", [False, True])
def test_no_tolerance_excuses_what_is_not_finite(actual, expected, infinities):
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        assert_close(actual, expected, Tolerance(absolute=np.inf, mismatches=1), infinities=infinities)


def test_even_an_expected_infinity_fails_by_default():
    with pytest.raises(AssertionError, match="inf, expected inf"):
        assert_close(np.inf, np.inf, Tolerance(absolute=1))


def test_a_fraction_of_the_elements_may_mismatch():
    assert_close([9, 0, 0, 0], np.zeros(4), Tolerance(mismatches=0.25))
    with pytest.raises(AssertionError, match=r"2 of 4 elements \(tolerance: mismatches 0.25\)"):
        assert_close([9, 9, 0, 0], np.zeros(4), Tolerance(mismatches=0.25))


@pytest.mark.parametrize("valid", [np.s_[1:-1, 1:-1], np.pad(np.ones((2, 2), bool), 1)], ids=["slices", "mask"])
def test_only_the_valid_region_counts_but_places_are_those_of_the_whole(valid):
    actual, expected = (np.pad(np.ones((2, 2)), 1, constant_values=border) for border in (np.nan, 1000))
    assert_close(actual, expected, EXACT, valid=valid)
    actual[2, 1] = 2
    with pytest.raises(AssertionError, match=r"1 of 4 elements.*\n  at \[2, 1\]: 2, expected 1"):
        assert_close(actual, expected, Tolerance(of_peak=0.1), valid=valid)


def test_an_empty_valid_region_is_a_mistake():
    with pytest.raises(ValueError, match="holds no element"):
        assert_close([1, 2], [3, 4], EXACT, valid=np.s_[1:-1])


def test_the_sizes_of_a_difference():
    found = difference([3, 5], [3, 4], Tolerance(absolute=1))
    assert (found.largest, found.rms, found.wrong, found.complaint) == (0.25, 0.2, 0, "")


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"conv has shape \(1,\), but \(\) is expected"):
        assert_close([1], 1, EXACT, "conv")


def test_a_failure_shows_the_worst_places_first():
    with pytest.raises(AssertionError, match="7 of 8 elements") as caught:
        assert_close([[0, 1, 9, 2], [np.nan, 3, 4, 5]], np.zeros((2, 4)), EXACT)
    lines = str(caught.value).splitlines()
    assert lines[1:3] == ["  at [1, 0]: nan, expected 0", "  at [0, 2]: 9, expected 0"]
    assert len(lines) == 6
