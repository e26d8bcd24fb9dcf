"""Keeping Python's cycle collector out of the way."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the collector. Building a graph makes many objects that stay, which it would walk again and again."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _paused = False
        gc.enable()


def age_all() -> None:
    """Move all objects to the oldest generation. After a large import, that spares the collector two walks."""
    if not gc.get_freeze_count():  # what the program has frozen must stay so
        gc.freeze()
        gc.unfreeze()


if hasattr(os, "register_at_fork"):  # a child has lost the thread that would end the pause
    os.register_at_fork(after_in_child=lambda: gc.enable() if _paused else None)
