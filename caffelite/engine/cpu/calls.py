"""The steps of a plan that run in Python, between two native calls."""

import ctypes
from collections.abc import Sequence
from math import prod

import numpy as np

from caffelite.engine.cpu.placement import Step
from caffelite.ir.ops.callbacks import Callback, evaluate
from caffelite.jit import Evaluator, Target, Variables
from caffelite.jit.launch import Locator


class Call:
    """A Callback's step. Its launch has no tasks, and only tells where its inputs and its result lie."""

    def __init__(self, step: Step, locate: Locator, target: Target) -> None:
        (result,) = step.computes
        assert isinstance(result.op, Callback)
        self._function, self._dtype = result.op.function, np.dtype(target.dtype.typestr)
        words = step.launch.words(locate, target)
        self._arrays = [
            Evaluator([*words[2 * n : 2 * n + 2], *x.shape]) for n, x in enumerate([*result.inputs, result])
        ]
        """Each gives the number of a base address, the bytes beyond that, and a shape."""

    def __call__(self, bases: Sequence[int], variables: Variables) -> None:
        """The function gets copies, since a traceback could keep its arguments for longer than the plan's memory."""
        *inputs, (address, (count,)) = (self._find(array, bases, variables) for array in self._arrays)
        arrays = [
            np.ndarray(shape, self._dtype, ctypes.string_at(start, prod(shape) * self._dtype.itemsize))
            for start, shape in inputs
        ]
        result = evaluate(self._function, arrays, count)
        ctypes.memmove(address, result.ctypes.data, result.nbytes)

    def _find(self, array: Evaluator, bases: Sequence[int], variables: Variables) -> tuple[int, list[int]]:
        if (numbers := array(variables)) is None:
            raise MemoryError
        base, offset, *shape = numbers
        return bases[base] + offset, shape
