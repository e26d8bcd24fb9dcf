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

    def iterate(self, solver: TrainingState, iteration: Callable[[], object], abandon: Callable[[], None]) -> bool:
        """False if any rank gave the iteration up, and called `abandon`. All have then undone it.

        If it raises, the weights are as they were too. After an error, the data stays ahead of the batch that failed.
        """
        start, slow = perf_counter(), solver.ranks.any(self._pace >= _SLOW)
        checkpoint = _Checkpoint(solver, with_layers=slow)
        try:
            abandoned = (self.attempt(iteration) if slow else iteration()) is False
        except BaseException as error:
            checkpoint.restore_weights()
            if isinstance(error, KeyboardInterrupt):
                checkpoint.restore_layers()
            raise
        if abandoned:
            abandon()
        if slow and solver.ranks.any(abandoned):
            checkpoint.restore_weights()
            checkpoint.restore_layers()
            return False
        self._pace = perf_counter() - start
        return True


class _Checkpoint:
    """What a snapshot would hold, in memory. It copies no weights, because a pass never overwrites what it reads."""

    def __init__(self, solver: TrainingState, *, with_layers: bool) -> None:
        wiring = solver.net.wiring
        blobs = [parameter.blob for parameter in wiring.parameters] + solver.history
        blobs += [blob for layer in wiring.layers for blob in layer.carried]
        self._solver, self._counts = solver, (solver.iter, solver.current_step)
        self._values = [(blob, blob.shape, blob.data_storage.value(blob.count, None)) for blob in blobs]
        self._states = [(layer, layer.save_state()) for layer in wiring.layers] if with_layers else []

    def restore_weights(self) -> None:
        """With their history, the running statistics, the recurrent states and the iteration's number."""
        self._solver.iter, self._solver.current_step = self._counts
        for blob, shape, value in self._values:
            blob.shape = shape
            blob.data_storage.put(value, blob.count)

    def restore_layers(self) -> None:
        """Their places in the data and in the random numbers."""
        for layer, state in self._states:
            if state:
                layer.load_state(state)
