"""The steps of a plan that run in Python, between two native calls."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from caffelite.engine.cpu.placement import Step
from caffelite.ir.ops.callbacks import Callback, evaluate
from caffelite.jit import Evaluator, Target, Variables
from caffelite.jit.launch import Locator


class _Array(NamedTuple):
    base: int
    """The number of the run's address from which its offset counts."""
    rank: int
    numbers: Evaluator
    """Its offset in bytes, and its shape."""

    def at(self, bases: Sequence[int], variables: Variables) -> tuple[int, Sequence[int]]:
        """Its address and its shape in one run."""
        if (numbers := self.numbers(variables)) is None:
            raise MemoryError
        return bases[self.base] + numbers[0], numbers[1 : 1 + self.rank]


class Call:
    """A Callback's step. Its launch has no tasks, and only tells where its inputs and its result lie."""

    def __init__(self, step: Step, locate: Locator, target: Target) -> None:
        (result,) = step.computes
        assert isinstance(result.op, Callback)
        self._function, self._dtype = result.op.function, np.dtype(target.dtype.typestr)
        words = step.launch.words(locate, target)
        places = zip(words[::2], words[1::2], [*result.inputs, result], strict=True)
        self._arrays = [_Array(base, x.ndim, Evaluator([offset, *x.shape])) for base, offset, x in places]

    def __call__(self, bases: Sequence[int], variables: Variables) -> None:
        """The function gets copies, since a traceback could keep its arguments for longer than the plan's memory."""
        *inputs, (address, (count,)) = (array.at(bases, variables) for array in self._arrays)
        arrays = [
            np.ndarray(shape, self._dtype, ctypes.string_at(start, prod(shape) * self._dtype.itemsize))
            for start, shape in inputs
        ]
        result = evaluate(self._function, arrays, count)
        ctypes.memmove(address, result.ctypes.data, result.nbytes)
