"""Where this process runs, and its place among solvers. All runs on the CPU, so asking for a GPU gives a warning."""

import os
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from caffelite.errors import warn

Items = TypeVar("Items")

# What launchers set: MPICH's, Intel's and Slurm's with PMI-2; Open MPI's; Slurm's with PMIx.
_LAUNCHERS = ("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMIX_RANK", "SLURM_NTASKS")
_solver_rank, _solver_count = next(
    ([int(os.environ[name]) for name in names] for names in _LAUNCHERS if set(names) <= os.environ.keys()), [0, 1]
)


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
    """Run on the CPU, which is the default."""


def set_mode_gpu() -> None:
    warn("A GPU was asked for, but none is available to caffelite: running on the CPU.")


def set_device(device: int) -> None:
    set_mode_gpu()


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
