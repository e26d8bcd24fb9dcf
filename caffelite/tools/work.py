"""Long loops: on all cores, and in sight."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

from caffelite.jit.target import thread_count
from caffelite.log import logger
from caffelite.pool import Pool

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 16  # items in a task: enough to hide its cost, and few enough that whole photos fit in memory


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], per_task: int = _CHUNK) -> Iterator[Result]:
    """`map` on all cores, in order. It runs only a little ahead of its consumer, so memory stays flat."""
    remaining, threads, wanted = iter(items), thread_count(), True
    running: deque[Future[list[Result]]] = deque()
    with Pool(threads, "caffelite-convert") as pool:
        try:
            while chunk := list(islice(remaining, per_task)):
                running.append(pool.submit(list, (function(item) for item in chunk if wanted)))
                if len(running) > 2 * threads:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            wanted = False  # so that an error or Ctrl-C waits only for the items under way


def tracked(items: Iterable[Item], total: int, unit: str = "files") -> Iterator[Item]:
    """The items, counted by a bar on a terminal and by Caffe's log lines elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, f"{total:,} {unit}", total, console=Console(stderr=True), transient=True)
        return
    for count, item in enumerate(items, 1):
        yield item
        if count % 1000 == 0 or count == total:
            logger.info(f"Processed {count} {unit}.")
