"""Threads for decoding, resizing and cropping images, all of which let go of the GIL."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from caffelite.ir.sizes import ceil_div
from caffelite.jit.target import thread_count
from caffelite.pool import Pool

T = TypeVar("T")
R = TypeVar("R")

_PARTS_PER_THREAD = 2
SMALL_IMAGE = 128 * 128
"""With fewer pixels in a call, threads lose more in passing the GIL to and fro than they gain."""


def on_all_cores(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`list(map(function, items))`. If several items fail, the error is that of the first."""
    if len(items) < 2 or thread_count() == 1:
        return list(map(function, items))
    size = ceil_div(len(items), _PARTS_PER_THREAD * thread_count())
    parts = _pool().map(lambda at: list(map(function, items[at : at + size])), range(0, len(items), size))
    return [result for part in parts for result in part]


def over_images(function: Callable[[T], R], items: Sequence[T], pixels: int) -> list[R]:
    """`on_all_cores` for a function that works on about so many pixels, unless they are too few for that."""
    return list(map(function, items)) if pixels < SMALL_IMAGE else on_all_cores(function, items)


@cache
def _pool() -> Pool:
    return Pool(thread_count(), "caffelite-decode")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
