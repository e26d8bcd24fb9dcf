"""Keeping Python's cycle collector out of the way."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 5000  # objects

_paused = False
_allowance = 1_000_000
"""How many more objects may be aged. Those never bring a full collection nearer, so their cycles could pile up."""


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
        try:
            _age_if_many()
        finally:
            _paused = False
            gc.enable()


def _age_if_many() -> None:
    """Move many new objects straight to the oldest generation, which spares the collector two walks over them."""
    global _allowance
    young, *_ = gc.get_count()
    if _MANY <= young <= _allowance and not gc.get_freeze_count():  # what the program has frozen must stay so
        _allowance -= young
        gc.freeze()
        gc.unfreeze()


if hasattr(os, "register_at_fork"):  # a child has lost the thread that would end the pause
    os.register_at_fork(after_in_child=lambda: gc.enable() if _paused else None)
