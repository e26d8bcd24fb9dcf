"""Timing single passes of engines that share a process."""

import time
from collections.abc import Callable
from timeit import repeat


def milliseconds(run: Callable[[], object], passes: int) -> float:
    """The best of this many passes."""
    time.sleep(0.3)  # until the threads of the engine before have stopped spinning
    return 1000 * min(repeat(run, number=1, repeat=passes))
