"""A pool of threads that serves for as long as any thread of the program runs."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_Jobs = SimpleQueue[Callable[[], None] | None]


class Pool(Executor):
    """Like `ThreadPoolExecutor`, which refuses all work once the main thread has ended, though others still train.

    The threads end with the pool, and do not keep the process from exiting.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._jobs = _Jobs()
        self._dismiss = weakref.finalize(self, self._jobs.put, None)
        self._dismiss.atexit = False  # other exit handlers may still have work for it
        self._threads = [
            threading.Thread(target=_serve, args=[self._jobs], name=name, daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        outcome = Future[R]()
        self._jobs.put(partial(_settle, outcome, partial(function, *args, **kwargs)))
        return outcome

    def shutdown(self, wait: bool = True, **_: Any) -> None:
        """End the threads after the work that has been submitted."""
        self._dismiss()
        if wait:
            for thread in self._threads:
                thread.join()


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # an idle thread must not keep its last result alive
    jobs.put(None)  # for the next thread


def _settle(outcome: Future[R], work: Callable[[], R]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
