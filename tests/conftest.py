import os
from pathlib import Path

import pytest

import caffelite
from caffelite.db import BACKENDS
from caffelite.jit import available_targets, using


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once per database format."""
    return request.param


@pytest.fixture(scope="session")
def corpus():
    """A folder of nets, weights and databases that other people made with Caffe."""
    folder = os.environ.get("CAFFELITE_CORPUS")
    if not folder:
        pytest.skip("CAFFELITE_CORPUS does not name a folder of other people's Caffe files")
    return Path(folder)


@pytest.fixture(params=available_targets(), ids=lambda target: f"{target.bits}bit")
def target(request):
    """Runs the test once per vector width that this CPU can execute."""
    with using(request.param) as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def seeded():
    caffelite.set_random_seed(1701)
