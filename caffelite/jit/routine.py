"""A sequence of launches, compiled and ready to run in one native call."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from caffelite.jit.compiler import function_address
from caffelite.jit.launch import Launch, Locator
from caffelite.jit.scheduler import Job
from caffelite.jit.target import Target
from caffelite.jit.threads import interruptibly, team

_SCRATCH, _CANCELLED, _BASES = map(int, (Job.SCRATCH, Job.CANCELLED, Job.BASES))
_PAGE = 1024  # floats
_LENGTHY = 2 * 10**9  # cycles: some tenths of a second, beside which a new thread for the run costs nothing


class Routine:
    """Each launch finishes before the next begins. One Python thread may run a routine at a time."""

    def __init__(
        self, launches: Sequence[Launch], locate: Locator, bases: int, target: Target, cycles: Sequence[int] = ()
    ) -> None:
        """`cycles` are a rough count for each launch. Ctrl-C can stop a run that takes many, between two tasks."""
        steps = [[_address(launch, target), launch.tasks, *launch.words(locate, target)] for launch in launches]
        self._words = np.fromiter(chain.from_iterable(steps), np.int64)
        self._steps = np.cumsum([self._words.ctypes.data, *(8 * len(step) for step in steps)], dtype=np.int64)
        self._cycles = list(accumulate(cycles or [0] * len(steps), initial=0))
        self._parallel = any(launch.tasks > 1 for launch in launches)
        pages = -(-max((launch.scratch for launch in launches), default=0) // _PAGE)
        self.scratch = pages * _PAGE * target.float_size // 4
        """Floats of scratch memory that each of the team's threads needs."""
        self._job = (ctypes.c_int64 * (Job.BASES + bases))()
        self._address = ctypes.addressof(self._job)
        self._job[Job.SCRATCH_STRIDE] = self.scratch
        self._select(0, len(steps))

    def bind(self, first: int, addresses: list[Any]) -> None:
        """Set the base addresses from number `first` on. They stay until they are set again."""
        self._job[_BASES + first : _BASES + first + len(addresses)] = addresses

    def run(self, scratch: int) -> None:
        self._job[_SCRATCH], self._job[_CANCELLED] = scratch, 0
        if self._lengthy:
            interruptibly(partial(team().run, self._address, self._parallel), self._cancel)
        else:
            team().run(self._address, self._parallel)

    @contextmanager
    def only(self, first: int, stop: int) -> Iterator[None]:
        """Within the block, `run` takes only these launches."""
        try:
            self._select(first, stop)
            yield
        finally:
            self._select(0, len(self._steps) - 1)

    def _select(self, first: int, stop: int) -> None:
        self._job[Job.STEPS], self._job[Job.COUNT] = self._steps[first:].ctypes.data, stop - first
        self._lengthy = self._cycles[stop] - self._cycles[first] > _LENGTHY * team().size

    def _cancel(self) -> None:
        self._job[_CANCELLED] = 1


def _address(launch: Launch, target: Target) -> int:
    if launch.standby:
        _address(launch.standby, target)
    return function_address(launch.signature, launch.kernel.__module__, launch.assembly, target)
