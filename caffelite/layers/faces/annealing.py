"""The base of layers whose margin changes as training goes on."""

from collections.abc import Sequence

from caffelite.engine import Blob, Tensor, current_graph
from caffelite.errors import DefinitionError, FormatError
from caffelite.layers.op_layer import OpLayer


class Annealed(OpLayer):
    """It counts its forward passes, from `param.iteration` on. A snapshot holds the count."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self.param.iteration < 0:
            raise DefinitionError(f"iteration must not be negative, but is {self.param.iteration}")
        self._passes_made: int = self.param.iteration
        self._counter = Blob(1)
        self.advance = self._count
        super().setup(bottom, top)

    def _count(self) -> None:
        self._counter.assign(self._passes_made)
        self._passes_made += 1

    def earlier_passes(self) -> Tensor:
        """How many forward passes came before the present one, with shape (1,)."""
        return current_graph().read(self._counter)

    def save_state(self) -> list[int]:
        return [self._passes_made]

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != 1:
            raise FormatError(f"the saved state {list(state)} is not that of a {self.type} layer")
        (self._passes_made,) = state

    def skip(self, passes: int) -> None:
        self._passes_made = self.param.iteration + passes
