"""Caffe's choice of device. Everything runs on the CPU, so asking for a GPU gives a warning."""

from caffelite.errors import warn


def set_mode_cpu() -> None:
    """Run on the CPU, which is the default."""


def set_mode_gpu() -> None:
    warn("A GPU was asked for, but none is available to caffelite: running on the CPU.")


def set_device(device: int) -> None:
    set_mode_gpu()
