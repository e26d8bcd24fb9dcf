"""pycaffe's interface for training with several solvers, for a group of one."""

import secrets

from caffelite import device
from caffelite.errors import DefinitionError
from caffelite.solvers.solver import Solver


class NCCL:
    """Lets scripts that are written for several GPUs run as one process, where there is nothing to exchange."""

    def __init__(self, solver: Solver, uid: str | bytes) -> None:
        if (count := device.solver_count()) > 1:
            raise DefinitionError(f"{count} solvers cannot train together: run one, with iter_size: {count}")

    @staticmethod
    def new_uid() -> str:
        return secrets.token_hex(16)

    def bcast(self) -> None:
        """Give every solver the first one's weights."""

    def on_start(self) -> None:
        """For `Solver.add_callback`."""

    def on_gradients_ready(self) -> None:
        """For `Solver.add_callback`: average the solvers' gradients."""

    def __call__(self, layer: int) -> None:
        """For `Net.after_backward`: average the gradients of one layer."""
