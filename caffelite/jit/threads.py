"""The threads that run jobs. Helpers spin while work keeps coming and sleep when it stops."""

import _thread
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue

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
        self._job = 0
        """The address of the job that has the team, if any."""
        self._asleep: set[int] = set()
        self._bell: SimpleQueue[None] = SimpleQueue()
        for thread in range(1, size):
            threading.Thread(target=self._serve, args=(thread,), name=f"caffelite-{thread}", daemon=True).start()

    def run(self, job: int, parallel: bool) -> None:
        """Run the job at this address. While the team serves another, the caller runs it alone."""
        # No call comes between the test and the claim, nor in the release, so no thread or signal handler can either.
        try:
            self._job = self._job or job
            if self._job != job:
                Team(1).run(job, parallel=False)
                return
            if parallel:
                self._board[_BUSY] = 1
                if self._asleep:
                    self._wake()
            self._lead(self._address, job)
        finally:
            if self._job == job:
                self._board[_BUSY] = self._job = 0

    def _serve(self, thread: int) -> None:
        while True:
            self._help(self._address, thread)
            self._asleep.add(thread)
            if not self._board[_BUSY]:  # or else a job began as this thread gave up waiting
                self._bell.get()
            self._asleep.remove(thread)

    def _wake(self) -> None:
        for _ in range(len(self._asleep) - self._bell.qsize()):
            self._bell.put(None)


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
    # Only bare locks will do: an exception inside `Thread.start` or a Future's methods can leave theirs held.
    working, unfinished, errors = threading.Lock(), threading.Lock(), list[BaseException]()
    unfinished.acquire()

    def work_aside() -> None:
        try:
            with working:
                work()
        except BaseException as error:
            errors.append(error)
        unfinished.release()

    try:
        _thread.start_new_thread(work_aside, ())
        while not unfinished.acquire(timeout=0.1):  # on Windows, a signal does not end a wait
            pass
    except BaseException:
        while True:
            try:
                cancel()  # work that has not begun by now will do nothing
                with working:
                    break
            except BaseException:
                continue
        raise
    if errors:
        raise errors[0]
    return None


def uninterrupted(work: Callable[[], None]) -> None:
    """Do all of the work or none. What a signal handler raises meanwhile comes out afterwards."""
    context, cancelled = copy_context(), list[bool]()
    interruptibly(lambda: None if cancelled else context.run(work), lambda: cancelled.append(True))


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
