"""Pointwise arithmetic as data, so that any kernel can apply it to its results before they leave the registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from caffelite.ir.dtypes import NARROW_DTYPES
from caffelite.ir.records import record
from caffelite.jit import Bundle, Index, Lanes, Vec, View, elementary, lane_count, simd
from caffelite.jit.narrow import nearest
from caffelite.kernels.region import Region

FUNCTIONS: dict[str, Callable[..., Vec]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "absolute": abs,
    "fma": simd.fma,
    "maximum": simd.maximum,
    "minimum": simd.minimum,
    "sqrt": simd.sqrt,
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "power": elementary.power,
    "truncate": elementary.truncate,
    "binade": lambda x: (x.bits() & Vec.of(float("inf")).bits()).reinterpret(),
    "copy": lambda x: x,
    **{f"to {dtype.name}": partial(nearest, dtype) for dtype in NARROW_DTYPES},
    "less": lambda a, b: (a < b).select(1.0, 0.0),
    "at_most": lambda a, b: (a <= b).select(1.0, 0.0),
    "equal": lambda a, b: a.equals(b).select(1.0, 0.0),
    "where": lambda condition, yes, no: condition.differs(0.0).select(yes, no),
}

Operand = int | float
"""An int numbers a value: first the formula's inputs, then the results of its instructions. A float is itself."""


class Formula(NamedTuple):
    instructions: tuple[tuple[str, tuple[Operand, ...]], ...] = ()
    results: tuple[Operand, ...] = (0,)

    def __call__(self, *inputs: Vec) -> list[Vec]:
        values = list(inputs)

        def look_up(operand: Operand) -> Any:
            return operand if isinstance(operand, float) else values[operand]

        for function, (first, *others) in self.instructions:
            values.append(FUNCTIONS[function](Vec.of(look_up(first)), *map(look_up, others)))
        return [Vec.of(look_up(result)) for result in self.results]


A = TypeVar("A", Region, View)
B = TypeVar("B", Region, View)


@record
class Fusion(Bundle, Generic[A]):
    """A formula with the arrays that it reads and writes, all of one shape.

    As a kernel's epilogue, the formula's first input is the kernel's own result and the operands follow.
    """

    formula: Formula
    operands: tuple[A, ...]
    results: tuple[A, ...]
    in_place: bool = False
    """Whether a result may lie on an operand, so that no element may be finished twice."""

    @property
    def arrays(self) -> tuple[A, ...]:
        return self.results + self.operands

    def holding(self, arrays: Sequence[B]) -> Fusion[B]:
        written = len(self.results)
        return Fusion(self.formula, tuple(arrays[written:]), tuple(arrays[:written]), self.in_place)

    def each(self, change: Callable[[A], B]) -> Fusion[B]:
        return self.holding([change(array) for array in self.arrays])

    def __getitem__(self: Fusion[View], index: Index | tuple[Index, ...]) -> Fusion[View]:
        return self.each(lambda view: view[index])

    def shifted(self: Fusion[View], *counts: Index) -> Fusion[View]:
        return self.each(lambda view: view.shifted(*counts))

    def evaluate(self: Fusion[View], lanes: Lanes, *given: Vec) -> list[Vec]:
        return self.formula(*given, *(operand.load(lanes) for operand in self.operands))

    def finish(self: Fusion[View], lanes: Lanes, *given: Vec) -> None:
        """Evaluate and store."""
        for result, value in zip(self.results, self.evaluate(lanes, *given), strict=True):
            result.store(lanes, value)

    def finish_run(self: Fusion[View], start: Index, given: Sequence[Vec], end: Index | None) -> None:
        """For neighbouring vectors. `end` is where the axis ends, if they may reach beyond it."""
        for n, value in zip(count(0, lane_count()), given):
            self.shifted(start).finish(Lanes(n, None if end is None else end - start - n), value)
