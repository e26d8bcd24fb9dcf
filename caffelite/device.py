"""Where this process runs, and its place among solvers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from caffelite.errors import CaffeError, warn

Items = TypeVar("Items")

# What launchers set: MPICH's, Intel's and Slurm's with PMI-2; Open MPI's; Slurm's with PMIx.
_LAUNCHERS = ("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMIX_RANK", "SLURM_NTASKS")
_solver_rank, _solver_count = next(
    ([int(os.environ[name]) for name in names] for names in _LAUNCHERS if set(names) <= os.environ.keys()), [0, 1]
)

_gpu_mode, _chosen = False, ""
_override: ContextVar[str | None] = ContextVar("gpu", default=None)


class Share(NamedTuple):
    """One solver's part of a stream that several take from in turn."""

    rank: int = 0
    solvers: int = 1

    def of(self, items: Items) -> Items:
        """Its items, in a sequence that starts with rank 0's."""
        return items[self.rank :: self.solvers]  # type: ignore[index, no-any-return]

    def draw(self, number: int) -> int:
        """Where its own draw of this number comes among all solvers' draws."""
        return number * self.solvers + self.rank


def share(training: bool) -> Share:
    """Solvers divide the data and the random numbers of training, but not those of tests."""
    return Share(_solver_rank, _solver_count) if training and _solver_count > 1 else Share()


def set_mode_cpu() -> None:
    """Run all nets on the CPU from their next pass on. This is the default."""
    global _gpu_mode
    _gpu_mode = False


def set_mode_gpu() -> None:
    """Run all nets on the GPU from their next pass on. If there is none, warn."""
    global _gpu_mode, _chosen
    _chosen = chosen_gpu() or ""
    _gpu_mode = bool(_chosen)


def set_device(device: int) -> None:
    """Choose the GPU by its number. As in Caffe, that does not change the mode."""
    global _chosen
    if names := gpus():
        _chosen = gpu_numbered(device, names)


def gpu_numbered(number: int, names: list[str]) -> str:
    if not 0 <= number < len(names):
        raise CaffeError(f"There is no GPU {number}. The GPUs are: {', '.join(map(str, range(len(names))))}.")
    return names[number]


def gpus() -> list[str]:
    """PyTorch's names for the GPUs, for a caller that wants one. If there is none, a warning says why."""
    names, lack = _find_gpus()
    if not names:
        warn(f"A GPU was asked for, but {lack}: running on the CPU.")
    return names


def _find_gpus() -> tuple[list[str], str]:
    listed = os.environ.get("CAFFELITE_GPUS")
    names = (listed or "").lower().replace(",", " ").split()
    if listed is not None and not names:
        return [], "CAFFELITE_GPUS lists none"
    try:
        import torch
    except (ImportError, OSError) as error:
        return [], f"the gpu extra is missing ({error}; install it with: pip install 'caffelite[gpu]')"
    present = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if unknown := [name for name in names if name not in ("cpu", *present)]:
        raise CaffeError(f"CAFFELITE_GPUS names '{unknown[0]}', but the devices are: {', '.join(['cpu', *present])}.")
    built = torch.backends.cuda.is_built()
    return names or present, "PyTorch finds no GPU" + ("" if built else f" (its build {torch.__version__} has no CUDA)")


def chosen_gpu() -> str | None:
    """The one from `set_device`, or else the first."""
    names = gpus()
    return _chosen if _chosen in names else next(iter(names), None)


def current_gpu() -> str | None:
    """The device that passes run on, or None for the CPU back end."""
    return _override.get() or (_chosen if _gpu_mode else None)


@contextmanager
def using_gpu(name: str) -> Iterator[None]:
    """Run this thread's passes on that device of PyTorch's, whatever the mode."""
    token = _override.set(name)
    try:
        yield
    finally:
        _override.reset(token)


def synchronize(name: str | None = None) -> None:
    """Wait until a GPU, by default the current one, has done all that it was given."""
    if (name := name or current_gpu()) and name != "cpu":
        import torch

        torch.cuda.synchronize(name)


def has_nccl() -> bool:
    """Whether solvers can train together, which they do through MPI."""
    return find_spec("mpi4py") is not None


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
