"""Where all randomness comes from.

Whatever draws numbers takes a key when it is set up, and from then on derives its numbers from that key and a counter
(a pass, a batch, an epoch). So draws do not depend on threads or prefetching, and can be repeated or resumed.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

_source: np.random.Generator | None = None  # numpy.random is slow to load, and a trained net needs none of it


def set_random_seed(seed: int) -> None:
    """Make every net and solver built from now on repeatable."""
    global _source
    _source = np.random.default_rng(int(seed) % 2**64)


def new_key() -> int:
    return int.from_bytes(os.urandom(8), "little") >> 1 if _source is None else int(_source.integers(2**63))


@dataclass
class StreamKeys:
    """The keys that the data layers of one net share, so that images stay in step with their labels and masks."""

    order: int  # which records come when
    transform: int | None = None  # crops and mirroring. The first data layer draws it


def generator(key: int, *counters: int) -> np.random.Generator:
    """The numbers that belong to this key and these counters."""
    return np.random.default_rng([key, *counters])
