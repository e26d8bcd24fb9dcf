"""Stand-ins for a signal handler or another thread that come at a chosen moment, so that tests can try every one."""

import sys
from contextlib import contextmanager, suppress
from itertools import count
from types import SimpleNamespace

from caffelite.garbage import uncollected


class Timeout(Exception):
    pass


def time_out():
    raise Timeout


@contextmanager
def interrupted(moment, handler):
    """Call `handler` at the block's n-th chance. CPython gives one as a function starts, and after a native call."""
    chances, outcome = count(), SimpleNamespace(happened=False)

    def watch(frame, event, _):
        if event in ("call", "c_return") and _can_raise(frame) and next(chances) == moment:
            outcome.happened = True
            handler()

    with uncollected(), suppress(Timeout):
        sys.setprofile(watch)
        try:
            yield outcome
        finally:
            sys.setprofile(None)


def _can_raise(frame):
    """Python drops an exception that comes out of a finalizer, a weak reference's callback or a closing generator."""
    names = frame.f_code.co_name, frame.f_back.f_code.co_name
    ours = frame.f_code.co_filename == __file__ or frame.f_globals["__name__"] in ("contextlib", "weakref")
    return "__del__" not in names and names[0] != "<genexpr>" and not ours
