"""A sequence of launches, compiled and ready to run in one native call."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np

from caffelite.jit.compiler import function_address
from caffelite.jit.launch import Launch, Locator
from caffelite.jit.scheduler import Job
from caffelite.jit.target import Target
from caffelite.jit.threads import interruptibly, team

_PAGE = 1024  # floats
_LENGTHY = 2 * 10**9  # cycles: some tenths of a second, beside which a new thread for the run costs nothing


class Routine:
    """Each launch finishes before the next begins. A routine never changes, so any number of threads may run it."""

    def __init__(self, launches: Sequence[Launch], locate: Locator, target: Target, cycles: Sequence[int] = ()) -> None:
        """`cycles` are a rough count for each launch. Ctrl-C can stop a run that takes many, between two tasks."""
        steps = [[_address(launch, target), launch.tasks, *launch.words(locate, target)] for launch in launches]
        self._words = np.fromiter(chain.from_iterable(steps), np.int64)
        self._steps = np.cumsum([self._words.ctypes.data, *(8 * len(step) for step in steps)], dtype=np.int64)
        self._first_step, self._count = self._steps.ctypes.data, len(steps)
        self._cycles = list(accumulate(cycles or [0] * len(steps), initial=0))
        self._parallel = any(launch.tasks > 1 for launch in launches)
        pages = -(-max((launch.scratch for launch in launches), default=0) // _PAGE)
        self.scratch = pages * _PAGE * target.float_size // 4
        """Floats of scratch memory that each of the team's threads needs."""

    def run(self, bases: list[int], scratch: int = 0, first: int = 0, stop: int | None = None) -> None:
        """Run the launches from `first` up to `stop`, on the buffers and the scratch memory at these addresses."""
        stop = self._count if stop is None else stop
        job = array("q", [self._first_step + 8 * first, stop - first, scratch, self.scratch, 0, *bases])  # see Job
        threads = team()
        if self._cycles[stop] - self._cycles[first] <= _LENGTHY * threads.size:
            threads.run(job.buffer_info()[0], self._parallel)
        else:
            self._run_lengthy(job)

    def _run_lengthy(self, job: "array[int]") -> None:
        def cancel() -> None:
            job[Job.CANCELLED] = 1

        interruptibly(lambda: team().run(job.buffer_info()[0], self._parallel), cancel)


def _address(launch: Launch, target: Target) -> int:
    if launch.standby:
        _address(launch.standby, target)
    return function_address(launch.signature, launch.kernel.__module__, launch.assembly, target)
