"""The base of layers whose margin changes as training goes on."""

from collections.abc import Sequence

from caffelite.engine import Blob, Tensor, current_graph
from caffelite.errors import DefinitionError, FormatError
from caffelite.layers.op_layer import OpLayer

_MOST_PASSES = 2**24  # from there on, a float32 cannot count in ones


class Annealed(OpLayer):
    """It counts its forward passes, from `param.iteration` on. A snapshot holds the count."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not 0 <= self.param.iteration <= _MOST_PASSES:
            raise DefinitionError(f"iteration must be from 0 to {_MOST_PASSES}, not {self.param.iteration}")
        self._counter = Blob(1)
        self.carried = [self._counter]
        self.skip(0)
        super().setup(bottom, top)

    def count_pass(self) -> Tensor:
        """Count the present forward pass, and return how many came before it, with shape (1,)."""
        graph = current_graph()
        count = graph.read(self._counter)
        if graph.differentiating:
            return count - 1  # the forward pass has counted itself
        graph.write(self._counter, count + 1)
        return count

    def save_state(self) -> list[int]:
        return [int(self._counter.peek().item())]

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != 1:
            raise FormatError(f"the saved state {list(state)} is not that of a {self.type} layer")
        self._counter.assign(state)

    def skip(self, passes: int) -> None:
        self._counter.assign(self.param.iteration + passes)
