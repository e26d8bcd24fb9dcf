"""Fixtures for pytest. To use them, put `pytest_plugins = ["caffelite.testing.fixtures"]` into conftest.py."""

from collections.abc import Callable, Iterator
from functools import partial

import pytest

from caffelite.jit import Target, available_targets, using
from caffelite.testing.layers import FORMATS, Format, check_forward


@pytest.fixture(params=available_targets(), ids=lambda target: f"{target.bits}bit")
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    """Runs the test once per vector width that this CPU can execute."""
    with using(request.param) as chosen:
        yield chosen


@pytest.fixture(params=FORMATS, ids=str)
def number_format(request: pytest.FixtureRequest) -> Format:
    """Runs the test once per precision, and for integers with free steps and with powers of two."""
    chosen: Format = request.param
    return chosen


@pytest.fixture
def check_layer(target: Target, number_format: Format) -> Callable[..., None]:
    """`check_forward`, once for each vector width and format."""
    return partial(check_forward, format=number_format)
