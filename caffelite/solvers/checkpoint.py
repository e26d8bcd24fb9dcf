"""Undoing an iteration that was interrupted."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caffelite.solvers.solver import Solver


class Checkpoint:
    """What a snapshot would hold, in memory. It copies no weights, because a pass never overwrites what it reads."""

    def __init__(self, solver: Solver) -> None:
        wiring = solver.net.wiring
        blobs = [*(parameter.blob for parameter in wiring.parameters), *solver.history]
        self._solver, self._counts = solver, (solver.iter, solver.current_step)
        self._values = [(blob, blob.data_storage.value(blob.count, None)) for blob in blobs]
        self._states = [(layer, state) for layer in wiring.layers if (state := layer.save_state())]

    def restore(self) -> None:
        self._solver.iter, self._solver.current_step = self._counts
        for blob, value in self._values:
            blob.data_storage.put(value, blob.count)
        for layer, state in self._states:
            layer.load_state(state)
