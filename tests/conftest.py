import os
from pathlib import Path

import pytest

from caffelite.db import BACKENDS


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
