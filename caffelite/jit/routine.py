"""A sequence of launches, compiled and ready to run in one native call."""

from array import array
from collections.abc import Sequence
from functools import reduce

from caffelite.ir.sizes import ceil_div, larger
from caffelite.jit.compiler import function_address
from caffelite.jit.evaluator import Evaluator, Variables
from caffelite.jit.launch import Launch, Locator
from caffelite.jit.scheduler import Job, Step
from caffelite.jit.target import Target
from caffelite.jit.threads import interruptibly, team

_PAGE = 4096  # bytes
_LENGTHY = 2 * 10**9  # cycles: some tenths of a second, beside which a new thread for the run costs nothing


class Routine:
    """Each launch finishes before the next begins. A routine never changes, so any number of threads may run it."""

    def __init__(self, launches: Sequence[Launch], locate: Locator, target: Target, cycles: Sequence[int] = ()) -> None:
        """`cycles` are a rough count for each launch. Ctrl-C can stop a run that takes many, between two tasks."""
        words: list[int] = []
        self._starts = [0]
        """Where each launch begins in the words, and where the last one ends."""
        for launch in launches:
            for variant in launch.variants:
                arguments = variant.words(locate, target)
                address = function_address(variant.signature, variant.kernel.__module__, variant.assembly, target)
                words += address, variant.tasks, Step.ARGUMENTS + len(arguments), *arguments
            self._starts.append(len(words))
        variants = [variant for launch in launches for variant in launch.variants]
        scratch = reduce(larger, [variant.scratch for variant in variants], 0) * target.dtype.itemsize
        most_tasks = reduce(larger, [variant.tasks for variant in variants], 0)
        self._evaluate = Evaluator([*words, ceil_div(scratch, _PAGE) * _PAGE, most_tasks, sum(cycles)])

    def at(self, variables: Variables = ()) -> "SizedRoutine":
        """With these values for the variables of its Sizes, which must have passed their guards."""
        words = self._evaluate(variables)
        if words is None:
            raise MemoryError
        return SizedRoutine(words, self._starts)


class SizedRoutine:
    __slots__ = ("_address", "_cycles", "_parallel", "_starts", "_words", "scratch")

    def __init__(self, words: "array[int]", starts: Sequence[int]) -> None:
        self._words, self._address, self._starts = words, words.buffer_info()[0], starts
        scratch, most_tasks, self._cycles = words[starts[-1] : starts[-1] + 3]
        self._parallel = most_tasks > 1
        self.scratch = scratch
        """Bytes of scratch memory that each of the team's threads needs."""

    def run(self, bases: list[int], scratch: int = 0, first: int = 0, stop: int = -1) -> None:
        """Run the launches from `first` up to `stop`, on the buffers and the scratch memory at these addresses."""
        begin, end = self._address + 8 * self._starts[first], self._address + 8 * self._starts[stop]
        job = array("q", [begin, end, scratch, self.scratch, 0, *bases])  # see Job
        threads = team()
        if self._cycles <= _LENGTHY * threads.size:
            threads.run(job.buffer_info()[0], self._parallel)
        else:
            self._run_lengthy(job)

    def _run_lengthy(self, job: "array[int]") -> None:
        def cancel() -> None:
            job[Job.CANCELLED] = 1

        interruptibly(lambda: team().run(job.buffer_info()[0], self._parallel), cancel)
