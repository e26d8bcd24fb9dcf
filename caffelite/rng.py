"""Where all randomness comes from.

Whatever draws numbers takes a key when it is set up, and from then on derives its numbers from that key and a counter
(a pass, a batch, an epoch). So draws do not depend on threads or prefetching, and can be repeated or resumed.
"""

import numpy as np

_source = np.random.default_rng()


def set_random_seed(seed: int) -> None:
    """Make every net and solver built from now on repeatable."""
    global _source
    _source = np.random.default_rng(seed % 2**64)


def new_key() -> int:
    return int(_source.integers(2**63))


def generator(key: int, *counters: int) -> np.random.Generator:
    """The numbers that belong to this key and these counters."""
    return np.random.default_rng([key, *counters])
