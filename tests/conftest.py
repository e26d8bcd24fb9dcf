import os
from pathlib import Path

import pytest

import caffelite
from caffelite.db import BACKENDS
from caffelite.testing.fixtures import check_layer, number_format, target  # noqa: F401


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


@pytest.fixture(autouse=True)
def seeded():
    caffelite.set_random_seed(1701)


@pytest.fixture(scope="session")
def bvlc():
    """The `bin` folder of an installation of BVLC Caffe, with `caffe`, its tools, and a `python` that has pycaffe."""
    folder = os.environ.get("CAFFELITE_BVLC")
    if not folder:
        pytest.skip("CAFFELITE_BVLC does not name an installation of BVLC Caffe")
    return Path(folder, "bin")
