import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

import caffelite
from caffelite.db import BACKENDS
from caffelite.log import logger
from caffelite.testing.fixtures import (  # noqa: F401
    GPU_DEVICES,
    TORCH_DEVICES,
    check_layer,
    cpu_target,
    number_format,
    on_torch,
    target,
)

ON_EVERY_BACK_END = "layers/*", "solvers/*", "engine/test_blob.py", "engine/test_promise.py"
IN_OTHER_PROCESSES = "test_ranks.py", "test_catalogue.py"
INTERRUPTED = "test_in_place.py"
"""Its interruptions would land in the fake CUDA device's own code, so it gets PyTorch's CPU device as it is."""


def pytest_generate_tests(metafunc):
    path = metafunc.definition.path
    chosen = any(path.match(f"tests/{pattern}") for pattern in ON_EVERY_BACK_END)
    if chosen and path.name not in IN_OTHER_PROCESSES and "target" not in metafunc.fixturenames:
        devices = ["torch-cpu", *GPU_DEVICES] if path.name == INTERRUPTED else TORCH_DEVICES
        metafunc.parametrize("back_end", ["native", *devices], indirect=True)


@pytest.fixture(autouse=True)
def back_end(request, monkeypatch):
    """Unless a test asks for it, the machine's GPU stays out of sight."""
    monkeypatch.setenv("CAFFELITE_GPUS", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    name = getattr(request, "param", "native")
    with nullcontext() if name == "native" else on_torch(name):
        yield name
    caffelite.set_mode_cpu()


@pytest.fixture
def heeding_ctrl_c():
    """A job in a shell's background starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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
def log_level():
    """A command sets it for the whole process."""
    logger.setLevel("INFO")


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
