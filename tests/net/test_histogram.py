"""The ranges that a histogram chooses, against the values themselves."""

import numpy as np
import pytest

from caffelite.net.histogram import Histogram

VALUES = np.random.default_rng(0).laplace(size=400_000).astype(np.float32)


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(np.float32(part))
    return histogram


def grid(candidate):
    step = max(-candidate[0], candidate[1], 1e-30) / 31
    return (-32 * step, 31 * step), step


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("percent", [90, 99.9, 100])
def test_a_percentile_is_right_to_a_bin_at_any_scale(percent, scale):
    values = VALUES * np.float32(scale)
    actual = histogram_of(values[:10], [], values[10:]).percentile(percent)
    np.testing.assert_allclose(actual, np.percentile(values, [100 - percent, percent]), rtol=1 / 32)


def test_the_least_error_is_that_of_a_search_over_the_values():
    def error(candidate):
        bounds, step = grid(candidate)
        return np.square((np.rint(VALUES / step) * step).clip(*bounds) - VALUES).mean()

    least = min(error((-end, end)) for end in np.linspace(2, 14, 49))
    assert error(histogram_of(VALUES).least_error(grid)) < 1.03 * least < 0.8 * error(histogram_of(VALUES).extremes)


@pytest.mark.parametrize(("values", "expected"), [([], (0, 0)), ([0, -0.0], (0, 0)), ([3, 3], (0, 3)), ([-3], (-3, 0))])
def test_a_blob_that_never_varies_keeps_its_value_and_zero(values, expected):
    histogram = histogram_of(values)
    assert histogram.extremes == histogram.percentile(99) == histogram.least_error(grid) == expected
