"""The shapes of a traced pass as plain numbers, for given values of its variables."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from caffelite.ir.sizes import Size, identity, settled
from caffelite.ir.tensor import Shape
from caffelite.jit import Evaluator, Variables


class Extents(NamedTuple):
    variables: Variables
    shapes: list[Shape]
    """By their numbers in a `ShapeTable`."""
    counts: list[int]


class ShapeTable:
    """The distinct shapes of a pass. Even a deep net has few, so a new size costs little."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._shapes: list[Shape] = []

    def number(self, shape: Shape) -> int:
        key: Hashable = shape
        if Size in map(type, shape):
            shape = tuple(map(settled, shape))
            key = identity(shape)
        if key not in self._numbers:
            self._numbers[key] = len(self._shapes)
            self._shapes.append(shape)
        return self._numbers[key]

    def close(self, guards: Sequence[Size]) -> None:
        """Take no more shapes, and get ready for `at`."""
        varying = {n: shape for n, shape in enumerate(self._shapes) if Size in map(type, shape)}
        starts = list(accumulate((len(shape) + 1 for shape in varying.values()), initial=0))
        self._varying = [(n, start, stop - 1) for n, start, stop in zip(varying, starts, starts[1:], strict=False)]
        self._evaluate = Evaluator([size for shape in varying.values() for size in (*shape, prod(shape))], guards)
        self._counts = list(map(prod, self._shapes))

    def at(self, variables: Variables) -> Extents | None:
        """None if the variables fail a guard."""
        values = self._evaluate(variables)
        if values is None:
            return None
        shapes, counts = self._shapes.copy(), self._counts.copy()
        numbers = tuple(values[: self._varying[-1][2] + 1]) if self._varying else ()
        for number, start, stop in self._varying:
            shapes[number], counts[number] = numbers[start:stop], numbers[stop]
        return Extents(variables, shapes, counts)
