"""How threads share the tasks of a job, as traced code.

The leader, which is the thread that asked for the job, takes the steps in order. It deals each step's tasks into one
queue per thread as equal ranges, so that a thread meets the same rows step after step, while they are in its cache.
A thread empties its own queue from the front, then the others' from the back. A step ends when its tasks are done,
not when all threads have arrived: a helper that is asleep or has lost its core holds nobody up.

All shared state is on the *board*, an array of words. A *job* is an array of words too, and so is each *step*.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

from caffelite.jit.compiler import function_address
from caffelite.jit.control import Var, loop, repeating, when
from caffelite.jit.ir import trace
from caffelite.jit.scalars import Bool, Index, Int, Pointer
from caffelite.jit.target import Target, available_targets
from caffelite.jit.words import Words, call, pause, pointer_to

LINE = 16
"""Words that different threads write are this far apart: two cache lines, which some cores fetch as a pair."""
_END = 2**32  # a queue is one word: its first task, plus this times the end of its range
_SPINS_PER_YIELD = 128
_PATIENCE = 400 * _SPINS_PER_YIELD  # about a millisecond, which bridges the Python between two passes


class Board(IntEnum):
    THREADS = 0
    YIELD = 1  # the system's function that offers this core to another thread
    BUSY = LINE  # while set, helpers do not go to sleep
    JOB = 2 * LINE
    STEP = 2 * LINE + 1
    DONE = 3 * LINE
    QUEUES = 4 * LINE


class Job(IntEnum):
    BEGIN = 0  # the address of the first step; the others follow it
    END = 1
    SCRATCH = 2
    SCRATCH_STRIDE = 3  # in bytes, from one thread to the next
    CANCELLED = 4  # while set, tasks are skipped
    BASES = 5  # the base addresses of the buffers follow from here


class Step(IntEnum):
    KERNEL = 0
    TASKS = 1
    LENGTH = 2  # in words
    ARGUMENTS = 3


def _lead(board: Words, job_address: Int) -> None:
    job, threads = Words(pointer_to(job_address)), board.read(Board.THREADS)
    board.write(Board.JOB, job_address)
    coming = Var(job.read(Job.BEGIN))
    with repeating() as another_step_if:
        step_address = coming.value
        another_step_if(step_address < job.read(Job.END))
        step = Words(pointer_to(step_address))
        coming.value = step_address + 8 * step.read(Step.LENGTH)
        tasks = step.read(Step.TASKS)
        with when(tasks.equals(1)):
            _run(job, step, 0, thread=0)
        with when(tasks > 1):
            board.write(Board.STEP, step_address)
            board.write(Board.DONE, 0)
            for behind in loop(threads):
                thread = threads - 1 - behind
                first, end = ((tasks * t + threads - 1) // threads for t in (thread, thread + 1))
                _queue(board, thread).write(0, first + end * _END)
            _work(board, thread=0)
            with _spinning(board) as (go_on_if, _):
                go_on_if(board.read(Board.DONE) < tasks)


def _help(board: Words, thread: Int) -> None:
    """Work on whatever is dealt, and return when there has been no job for a while."""
    with _spinning(board) as (go_on_if, spins):
        queue = _queue(board, thread).read()
        with when(queue % _END < queue // _END):
            _work(board, thread)
            spins.value = Int.of(0)
        with when(spins.value > _PATIENCE):
            go_on_if(board.read(Board.BUSY) > 0)


def _work(board: Words, thread: Index) -> None:
    threads, finished = board.read(Board.THREADS), Var(Int.of(0))
    for distance in loop(threads):
        queue, own = _queue(board, (Int.of(distance) + thread) % threads), Int.of(distance).equals(0)
        with repeating() as go_on_if:
            state = queue.read()
            first, end = state % _END, state // _END
            go_on_if(first < end)
            with when(queue.exchange(state, own.select(state + 1, state - _END))):
                # The step cannot end before this task is reported, so what the board says now is about this task.
                job, step = (Words(pointer_to(board.read(word))) for word in (Board.JOB, Board.STEP))
                _run(job, step, own.select(first, end - 1), thread)
                finished.value += 1
    board.add(Board.DONE, finished.value)


def _run(job: Words, step: Words, task: Index, thread: Index) -> None:
    scratch = pointer_to(job.read(Job.SCRATCH)).advanced(job.read(Job.SCRATCH_STRIDE) * thread, "i8")
    with when(job.read(Job.CANCELLED).equals(0)):
        call(step.read(Step.KERNEL), step.at(Step.ARGUMENTS).pointer, job.at(Job.BASES).pointer, Int.of(task), scratch)


def _queue(board: Words, thread: Index) -> Words:
    return board.at(thread * LINE + Board.QUEUES)


@contextmanager
def _spinning(board: Words) -> Iterator[tuple[Callable[[Bool], None], Var[Int]]]:
    """A waiting loop. It keeps offering its core to other threads, which may be the ones that it waits for."""
    spins = Var(Int.of(0))
    with repeating() as go_on_if:
        yield go_on_if, spins
        pause()
        spins.value += 1
        with when((spins.value % _SPINS_PER_YIELD).equals(0)):
            call(board.read(Board.YIELD))


def _native(role: Callable[[Words, Int], None]) -> Callable[[int, int], None]:
    def assembly(name: str, target: Target) -> str:
        return trace(name, ["ptr %board", "i64 %word"], lambda: role(Words(Pointer("%board")), Int("%word")), target)

    address = function_address(f"{__name__}.{role.__name__}", __name__, assembly, available_targets()[0])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


@cache
def entry_points() -> tuple[Callable[[int, int], None], Callable[[int, int], None]]:
    """`lead(board, job)` and `help(board, thread)`, which run without the GIL."""
    return _native(_lead), _native(_help)
