"""pycaffe's stopwatch."""

from time import perf_counter

from caffelite.device import synchronize


class Timer:
    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            synchronize()
            self._started = perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            synchronize()
            self._seconds = perf_counter() - self._started
            self._started = None

    @property
    def ms(self) -> float:
        """The milliseconds from the last start to its stop. Reading them stops the timer."""
        self.stop()
        return 1000 * self._seconds
