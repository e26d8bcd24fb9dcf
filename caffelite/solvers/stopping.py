"""Giving up a test or a slow iteration for an interrupt, and undoing an iteration that does not finish."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Literal, TypeVar

from caffelite.solvers.state import TrainingState

T = TypeVar("T")

_SLOW = 0.3  # seconds. An interrupt waits for an iteration that is quicker than this


class Stopping:
    def __init__(self) -> None:
        self.wanted = self._abandonable = False
        self._pace = math.inf  # the seconds that the last iteration took

    def interrupt(self) -> None:
        self.wanted = True
        if self._abandonable:
            raise KeyboardInterrupt

    def check(self, *_: object) -> None:
        """Within `attempt`, give up now if a stop is wanted."""
        if self.wanted:
            raise KeyboardInterrupt

    def attempt(self, work: Callable[[], T]) -> T | Literal[False]:
        """False if the work was given up. A KeyboardInterrupt that no request explains is passed on."""
        try:
            try:
                self._abandonable = True
                return work()
            finally:
                self._abandonable = False
        except KeyboardInterrupt:
            if not self.wanted:
                raise
            return False

    def iterate(
        self,
        solver: TrainingState,
        iteration: Callable[[], object],
        abandon: Callable[[], None],
        update: Callable[[], None] | None,
    ) -> bool:
        """False if any rank gave the iteration up, and called `abandon`. All have then undone it.

        If it raises, the weights are as they were too. After an error, the data stays ahead of the batch that failed.
        An `update` of its own follows the `iteration`. Once that is counted, it stays whatever comes.
        """
        start, slow = perf_counter(), solver.ranks.any(self._pace >= _SLOW)
        checkpoint = _Checkpoint(solver, with_history=not update, with_layers=slow)
        try:
            abandoned = (self.attempt(iteration) if slow else iteration()) is False
            if abandoned:
                abandon()
            if slow and solver.ranks.any(abandoned):
                checkpoint.restore(with_layers=True)
                return False
            if update:
                update()
        except BaseException as error:
            if not update or solver.iter == checkpoint.iter:
                checkpoint.restore(with_layers=isinstance(error, KeyboardInterrupt))
            raise
        self._pace = perf_counter() - start
        return True


class _Checkpoint:
    """What a snapshot would hold, in memory. It copies no weights, because no pass writes over them."""

    def __init__(self, solver: TrainingState, *, with_history: bool, with_layers: bool) -> None:
        wiring = solver.net.wiring
        blobs = [parameter.blob for parameter in wiring.parameters] + (solver.history if with_history else [])
        blobs += [blob for layer in wiring.layers for blob in layer.carried]
        self._solver, self.iter, self._current_step = solver, solver.iter, solver.current_step
        self._plateau = solver.plateau
        self._values = [(blob, blob.shape, blob.data_storage.value(blob.count, None)) for blob in blobs]
        self._states = [(layer, layer.save_state()) for layer in wiring.layers] if with_layers else []

    def restore(self, *, with_layers: bool) -> None:
        """The weights, history, running statistics and recurrent states, and perhaps the layers' places in the data."""
        self._solver.iter, self._solver.current_step = self.iter, self._current_step
        self._solver.plateau = self._plateau
        for blob, shape, value in self._values:
            blob.shape = shape
            blob.data_storage.put(value, blob.count)
        for layer, state in self._states:
            if state and with_layers:
                layer.load_state(state)
