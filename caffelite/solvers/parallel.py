"""pycaffe's interface for training with several solvers."""

import secrets

from caffelite.solvers.solver import Solver


class NCCL:
    """For scripts that were written for several GPUs. Solvers average their gradients unasked, so hooks do nothing."""

    def __init__(self, solver: Solver, uid: str | bytes = "") -> None:
        self._solver = solver

    @staticmethod
    def new_uid() -> str:
        return secrets.token_hex(16)

    def bcast(self) -> None:
        """Give every solver the first one's weights."""
        self._solver.broadcast_weights()

    def on_start(self) -> None:
        """For `Solver.add_callback`."""

    def on_gradients_ready(self) -> None:
        """For `Solver.add_callback`."""

    def __call__(self, layer: int) -> None:
        """For `Net.after_backward`."""
