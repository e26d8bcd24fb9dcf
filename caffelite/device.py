"""Where this process runs, and its place among solvers. All runs on the CPU, so asking for a GPU gives a warning."""

from caffelite.errors import warn

_solver_count, _solver_rank = 1, 0


def set_mode_cpu() -> None:
    """Run on the CPU, which is the default."""


def set_mode_gpu() -> None:
    warn("A GPU was asked for, but none is available to caffelite: running on the CPU.")


def set_device(device: int) -> None:
    set_mode_gpu()


def has_nccl() -> bool:
    return False


def solver_count() -> int:
    return _solver_count


def solver_rank() -> int:
    return _solver_rank


def set_solver_count(count: int) -> None:
    global _solver_count
    _solver_count = count


def set_solver_rank(rank: int) -> None:
    global _solver_rank
    _solver_rank = rank


def set_multiprocess(multiprocess: bool) -> None:
    """Tell Caffe that its solvers are processes rather than threads. Here that changes nothing."""
