"""The processes that train one net together. `Ranks` is a process on its own, and `MPIRanks` one of an MPI job's."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import numpy as np

from caffelite import device
from caffelite.engine import Array
from caffelite.errors import CaffeError, blaming
from caffelite.extras import require
from caffelite.jit.target import thread_count
from caffelite.log import logger

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls in the same order."""

    rank, count = 0, 1

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` gives in rank 0, which alone calls it."""
        return make()

    def gather(self, item: T) -> list[T]:
        """In rank 0 every rank's item, and elsewhere nothing."""
        return [item]

    def any(self, flag: bool) -> bool:
        return flag

    def sum(self, values: Array, total: Array) -> None:
        total[...] = values

    def ending_together(self) -> AbstractContextManager[None]:
        """An error in this block names its rank, and ends all ranks when this one exits: they would wait for ever."""
        return nullcontext()


class MPIRanks(Ranks):
    def __init__(self) -> None:
        try:
            self._mpi = require("mpi4py.MPI", "mpi")
        except RuntimeError as error:  # which is also what mpi4py raises when it finds no MPI library
            raise CaffeError(str(error)) from error
        self._all, self._failed = self._mpi.COMM_WORLD.Dup(), False
        self.rank, self.count = self._all.rank, self._all.size
        if self.rank:
            logger.setLevel(max(logger.level, logging.WARNING))
        self._divide_cores()
        report = sys.excepthook

        def report_and_fail(*error: Any) -> None:
            report(*error)
            self._fail()

        sys.excepthook = report_and_fail

    def from_first(self, make: Callable[[], T]) -> T:
        item: T = self._all.bcast(None if self.rank else make())
        return item

    def gather(self, item: T) -> list[T]:
        return self._all.gather(item) or []

    def any(self, flag: bool) -> bool:
        vote = np.array([flag])
        self._all.Allreduce(self._mpi.IN_PLACE, vote, self._mpi.LOR)
        return bool(vote[0])

    def sum(self, values: Array, total: Array) -> None:
        self._all.Allreduce(values, total)

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with blaming("" if self._failed else f"rank {self.rank}"):
                self._fail()
                raise

    def _fail(self) -> None:
        self._failed = True
        require("mpi4py.run", "mpi").set_abort_status(1)

    def _divide_cores(self) -> None:
        """Ranks that the launcher has bound to cores of their own keep all of those."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        sharers = self._all.Split_type(self._mpi.COMM_TYPE_SHARED).allgather(cores).count(cores)
        os.environ.setdefault("CAFFELITE_THREADS", str(max(thread_count() // sharers, 1)))


_join = cache(MPIRanks)


def current_ranks() -> Ranks:
    """The ranks that `solver_count` speaks of. The first call joins them."""
    place = device.solver_rank(), device.solver_count()
    if place[1] == 1:
        return Ranks()
    ranks = _join()
    if (ranks.rank, ranks.count) != place:
        raise CaffeError(
            f"this is solver {place[0]} of {place[1]}, but to MPI it is rank {ranks.rank} of {ranks.count}. "
            f"Start it with `mpiexec -n {place[1]}`, from the same MPI as the library that mpi4py loads."
        )
    return ranks
