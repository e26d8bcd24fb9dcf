"""The threads that run jobs. Helpers spin while work keeps coming and sleep when it stops."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from caffelite.jit.scheduler import LINE, Board, entry_points
from caffelite.jit.target import thread_count

_BUSY = int(Board.BUSY)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._lead, self._help = entry_points()
        self._board = (ctypes.c_int64 * (Board.QUEUES + size * LINE))()
        self._address = ctypes.addressof(self._board)
        self._board[Board.THREADS], self._board[Board.YIELD] = size, _yield_address()
        self._in_use = threading.Lock()
        self._asleep: list[threading.Lock] = []
        for thread in range(1, size):
            threading.Thread(target=self._serve, args=(thread,), name=f"caffelite-{thread}", daemon=True).start()

    def run(self, job: int, parallel: bool) -> None:
        """Run the job at this address. While the team serves another Python thread, the caller runs it alone."""
        if not self._in_use.acquire(blocking=False):
            Team(1).run(job, parallel=False)
            return
        try:
            if parallel:
                self._board[_BUSY] = 1
                if self._asleep:
                    self._wake()
            self._lead(self._address, job)
        finally:
            self._board[_BUSY] = 0
            self._in_use.release()

    def _serve(self, thread: int) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._help(self._address, thread)
            self._asleep.append(bell)
            if self._board[_BUSY]:  # a job began as this thread gave up waiting
                self._wake()
            bell.acquire()

    def _wake(self) -> None:
        with suppress(IndexError):
            while True:
                self._asleep.pop().release()


@cache
def team() -> Team:
    """The process's team. Threads do not survive a fork, so a child makes its own."""
    shared = Team(thread_count())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shared))  # helpers may still watch the board during shutdown
    return shared


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.cache_clear)


def interruptibly(work: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Do native work on another thread, since Python handles signals only on the main one and between native calls.

    If a handler raises, the work is cancelled and then awaited, whatever else comes: it uses the caller's memory.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    from concurrent.futures import Future

    outcome = Future[None]()

    def work_aside() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

    try:
        threading.Thread(target=work_aside, name="caffelite-0").start()
        while True:
            with suppress(TimeoutError):
                return outcome.result(0.1)  # on Windows, a signal does not end a wait
    finally:
        while not outcome.done():
            with suppress(BaseException):
                cancel()
                if not outcome.cancel():
                    outcome.result()


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
