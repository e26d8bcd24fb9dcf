"""Fixtures for pytest. To use them, put `pytest_plugins = ["caffelite.testing.fixtures"]` into conftest.py."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import pytest

from caffelite.device import using_gpu
from caffelite.jit import Target, available_targets, current_target, using
from caffelite.testing.layers import FORMATS, Format, check_forward

GPU_DEVICES = ["torch-cuda"] if shutil.which("nvidia-smi") else []
"""Asking PyTorch itself would add seconds to every start of pytest."""
TORCH_DEVICES = ["torch-fake", *GPU_DEVICES]
"""Where the GPU back end is tested."""


def on_torch(name: str) -> AbstractContextManager[object]:
    """Run passes on the GPU back end, or skip the test.

    "torch-cpu" is PyTorch's CPU device, "torch-fake" is the same under CUDA's rules, and "torch-cuda" is a GPU.
    """
    torch = pytest.importorskip("torch", reason="the GPU back end needs PyTorch, from the gpu extra")
    if name == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    if name == "torch-fake":
        from caffelite.testing.fake_cuda import fake_cuda  # which imports PyTorch

        return fake_cuda()
    return using_gpu("cuda:0" if name == "torch-cuda" else "cpu")


def _name(target: Target | str) -> str:
    return target if isinstance(target, str) else f"{target.bits}bit"


@pytest.fixture(params=available_targets(), ids=_name)
def cpu_target(request: pytest.FixtureRequest) -> Iterator[Target]:
    """Runs the test once per vector width that this CPU can execute."""
    with using(request.param) as chosen:
        yield chosen


@pytest.fixture(params=[*available_targets(), *TORCH_DEVICES], ids=_name)
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    """As `cpu_target`, and then on the GPU back end: on a fake CUDA device, and on a GPU if there is one."""
    with on_torch(request.param) if isinstance(request.param, str) else using(request.param):
        yield current_target()


@pytest.fixture(params=FORMATS, ids=str)
def number_format(request: pytest.FixtureRequest) -> Format:
    """Runs the test once per precision, and for integers with free steps and with powers of two."""
    chosen: Format = request.param
    return chosen


@pytest.fixture
def check_layer(target: Target, number_format: Format) -> Callable[..., None]:
    """`check_forward`, once for each target and format."""
    return partial(check_forward, format=number_format)
