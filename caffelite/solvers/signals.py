"""Letting signals stop a solver, or make it take a snapshot."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from caffelite.solvers.solver import Solver

EFFECTS: dict[str, Callable[[Solver], None]] = {
    "stop": Solver.interrupt,
    "snapshot": Solver.request_snapshot,
    "none": lambda solver: None,
}


@contextmanager
def obeying_signals(solver: Solver, **effects: str) -> Iterator[None]:
    """Inside the block, each signal has its effect: `SIGTERM="stop"`. One that this system lacks is left out."""
    actions = {number: EFFECTS[effects[number.name]] for number in signal.Signals if number.name in effects}
    with ExitStack() as stack:
        for number in actions:
            before = signal.signal(number, lambda caught, frame: actions[signal.Signals(caught)](solver))
            stack.callback(signal.signal, number, before)
        yield
