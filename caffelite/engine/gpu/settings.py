"""PyTorch's settings while our operations run. They are the whole process's, so each is put back afterwards."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_lock = threading.RLock()


@contextmanager
def exactly(device: torch.device) -> Iterator[None]:
    """No TF32, no autocast, and only those of cuDNN's algorithms that give the same bits each time."""
    cudnn = torch.backends.cudnn
    with _lock, ExitStack() as stack:
        # Despite its name, this is for all of CUDA. Convolutions that follow it could not be put back if we set them.
        stack.callback(_put_back, cudnn.fp32_precision)
        cudnn.fp32_precision = "ieee"
        for kind in cudnn.conv, torch.backends.cuda.matmul:
            if kind.fp32_precision == "tf32":
                stack.callback(setattr, kind, "fp32_precision", "tf32")
                kind.fp32_precision = "ieee"
        for name, wanted in ("deterministic", True), ("benchmark", False):
            if getattr(cudnn, name) != wanted:
                stack.callback(setattr, cudnn, name, not wanted)
                setattr(cudnn, name, wanted)
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Within `exactly`, for operands that TF32 holds without loss, as it does f16 and bf16. Sums stay in 32 bits."""
    torch.backends.cudnn.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cudnn.fp32_precision = "ieee"


@contextmanager
def without_atomics() -> Iterator[None]:
    """Within `exactly`, for a call that would add in any order. Not for all calls, since it also fills new tensors."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # `use_deterministic_algorithms` would import PyTorch's compiler
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _put_back(precision: str) -> None:
    """If the setting for all devices gives this precision, CUDA's goes back to following that."""
    torch.backends.cudnn.fp32_precision = "none"
    if torch.backends.cudnn.fp32_precision != precision:
        torch.backends.cudnn.fp32_precision = precision
