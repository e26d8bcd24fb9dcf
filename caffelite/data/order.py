"""The order in which examples come, epoch after epoch, from any position and in constant memory."""

from collections.abc import Iterator
from itertools import chain, count, islice

import numpy as np
from numpy.typing import NDArray

from caffelite import rng

_AT_ONCE = 16384
_ROUNDS = 6


def numbered_batches(length: int, batch_size: int, position: int, key: int | None) -> Iterator[list[int]]:
    """Numbers below `length`, each once per epoch: ascending, or in an order that `key` and the epoch decide."""
    first, offset = divmod(position, length)
    runs = (run for epoch in count(first) for run in _epoch(length, offset if epoch == first else 0, key, epoch))
    numbers = chain.from_iterable(run.tolist() for run in runs)
    while True:
        yield list(islice(numbers, batch_size))


def _epoch(length: int, offset: int, key: int | None, epoch: int) -> Iterator[NDArray[np.integer]]:
    if key is not None and length <= _AT_ONCE:
        yield rng.generator(key, epoch).permutation(length)[offset:]
        return
    for start in range(offset, length, _AT_ONCE):
        places = np.arange(start, min(start + _AT_ONCE, length), dtype=np.uint64)
        yield places if key is None else _permuted(places, length, rng.generator(key, epoch))


def _permuted(places: NDArray[np.uint64], length: int, random: np.random.Generator) -> NDArray[np.uint64]:
    """A Feistel network permutes all numbers of so many bits. One that lands beyond `length` goes through again."""
    half = ((length - 1).bit_length() + 1) // 2
    keys = random.integers(2**64, size=_ROUNDS, dtype=np.uint64)
    pending = np.arange(len(places))
    while pending.size:
        left, right = np.divmod(places[pending], 2**half)
        for key in keys:
            mixed = (right ^ key) * 0xBF58476D1CE4E5B9  # SplitMix64's multipliers
            left, right = right, left ^ ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB >> (64 - half))
        places[pending] = left << half | right
        pending = pending[places[pending] >= length]
    return places
