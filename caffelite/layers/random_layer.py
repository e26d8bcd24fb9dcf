"""The base of layers that draw random numbers."""

from collections.abc import Sequence

import numpy as np

from caffelite import rng
from caffelite.engine import Blob, Tensor, current_graph, uniform
from caffelite.errors import FormatError
from caffelite.layers.op_layer import OpLayer

_SPREAD = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio: its multiples are far apart in both halves


class RandomLayer(OpLayer):
    """Its numbers depend only on its key and on how many passes it has run, so a pass can be replayed or resumed."""

    @property
    def is_random(self) -> bool:
        """False if this definition of the layer draws nothing. It then has no state, and no work before a pass."""
        return True

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self.is_random:
            self._key, self._draws, self._seed, self.advance = rng.new_key(), 0, Blob(2), self._reseed
        super().setup(bottom, top)

    def _reseed(self) -> None:
        self._draws += 1
        seed = (self._key + self.share.draw(self._draws) * _SPREAD) % 2**64
        self._seed.adopt(np.array([seed >> 40, seed >> 16 & 0xFFFFFF], np.float32))

    def uniform(self, like: Tensor) -> Tensor:
        """Numbers in [0, 1), new in each forward pass and the same in the backward pass after it."""
        return uniform(like, current_graph().read(self._seed))

    def save_state(self) -> list[int]:
        return [self._key, self._draws] if self.is_random else []

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != len(self.save_state()):
            raise FormatError(f"the saved state {list(state)} is not that of a {self.type} layer")
        if state:
            self._key, self._draws = state

    def skip(self, passes: int) -> None:
        self._draws = passes
