"""Changing a whole array's layout outside any plan."""

from collections.abc import Hashable
from functools import cache

from caffelite.ir.expressions import Scope
from caffelite.jit import Routine, Target, current_target, team
from caffelite.kernels import maps
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region

_TYPICAL_SIZES = 1, 64, 64


def transpose(source: int, destination: int, count: int, rows: int, columns: int) -> None:
    """Transpose each of `count` matrices of 32-bit floats, from one address to another."""
    _routine(current_target(), team().size).at((count + 1, rows + 1, columns + 1)).run([source, destination])


@cache
def _routine(target: Target, threads: int) -> Routine:
    """A variable is at least 2, so each stands for one more than its size."""
    scope = Scope()
    shape = tuple(scope.variable(size + 1) - 1 for size in _TYPICAL_SIZES)
    launch = maps.copy(Region.dense(0, shape), Region.dense(1, shape, order=(0, 2, 1)), Machine(target, threads))
    places: dict[Hashable, tuple[int, int]] = {0: (0, 0), 1: (1, 0)}
    return Routine([launch], places.__getitem__, target)
