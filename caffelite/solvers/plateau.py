"""What the plateau policy remembers of the loss."""

from typing import NamedTuple

import numpy as np

from caffelite.proto.caffe_pb2 import SolverState

_NO_LOSS_YET = SolverState().minimum_loss


class Plateau(NamedTuple):
    minimum_loss: float = _NO_LOSS_YET
    """The lowest smoothed loss so far."""
    last_event: int = 0
    """The iteration of that low, or of the rate's last drop if that came later."""
    recent_losses: tuple[float, ...] = ()

    def after(self, iteration: int, loss: float, window: int) -> "Plateau":
        """With one more iteration's loss. The smoothed loss is the mean of the last `window`."""
        recent = (*self.recent_losses, loss)[-window:]
        with np.errstate(over="ignore"):
            smoothed = float(np.float32(sum(recent) / len(recent)))  # as a solverstate keeps it
        if smoothed < self.minimum_loss:
            return Plateau(smoothed, iteration, recent)
        return self._replace(recent_losses=recent)

    @classmethod
    def from_proto(cls, state: SolverState) -> "Plateau":
        return cls(state.minimum_loss, state.iter_last_event, tuple(state.recent_loss))

    def to_proto(self, into: SolverState) -> None:
        into.minimum_loss, into.iter_last_event, into.recent_loss[:] = self
