"""One graph from the traces of a net at several sizes. Numbers in which they differ are computed from shapes."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Tensor, full
from caffelite.errors import ShapeError, blaming
from caffelite.formats.onnx.lowering import simpler
from caffelite.formats.onnx.operator import Integers, Operator, floats, indices, integers, length, node, ops
from caffelite.formats.onnx.tracing import Trace
from caffelite.ir.ops.leaves import Constant, Leaf, Literal

Twins = tuple[Tensor, ...]
"""The same value in each trace."""
Numbers = NDArray[np.int64]
"""The same number, or list of numbers, in each trace."""

_DIFFERENT = "what it computes changes with the size"


class Merged:
    """Raises a ShapeError that names the first layer which no one graph can serve at all the sizes."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces = traces
        self._merged: dict[Twins, Tensor] = {
            twins: twins[0] for twins in zip(*(trace.inputs.values() for trace in traces), strict=True)
        }
        self.tensors: dict[Tensor, Tensor] = {}
        """What becomes of the tops in the first trace."""
        for site, tops in traces[0].tops.items():
            self._bottoms = list(self._lowered([trace.bottoms[site] for trace in traces]).values())
            with blaming(site.place):
                for number, twins in self._lowered([trace.tops[site] for trace in traces]).items():
                    self.tensors[tops[number]] = self._merge(twins)
        with blaming("the outputs"):
            outputs = self._lowered([list(trace.outputs.values()) for trace in traces]).values()
            self.outputs = dict(zip(traces[0].outputs, map(self._merge, outputs), strict=True))

    def _lowered(self, blobs: Sequence[Sequence[Tensor]]) -> dict[int, Twins]:
        """By their numbers, those of a layer's bottoms or tops that the outputs need."""
        return {
            number: tuple(trace.lowered[x] for trace, x in zip(self.traces, twins, strict=True))
            for number, twins in enumerate(zip(*blobs, strict=True))
            if all(x in trace.lowered for trace, x in zip(self.traces, twins, strict=True))
        }

    def _merge(self, twins: Twins) -> Tensor:
        pending = [twins]  # a stack of our own, since an unrolled layer can be deeper than Python's
        while pending:
            if pending[-1] in self._merged:
                pending.pop()
            elif missing := [x for x in _operands(pending[-1]) if x not in self._merged]:
                pending += missing
            else:
                ready = pending.pop()
                self._merged[ready] = self._join(ready)
        return self._merged[twins]

    def _join(self, twins: Twins) -> Tensor:
        first = twins[0]
        if all(x is first for x in twins):
            return first
        if not isinstance(first.op, Leaf | Operator):  # learned, but different at each size: so compute it
            return self._merge(tuple(simpler(x) for x in twins))
        if isinstance(first.op, Leaf):
            return self._leaf(twins)
        operands, inputs = _operands(twins), []
        for xs in zip(*(x.inputs for x in twins), strict=True):
            if xs in set(operands):
                inputs.append(self._merged[xs])
            elif first.op.type == "Reshape" and (shape := _relative(_numbers(xs), _shapes(operands[0]))):
                inputs.append(integers(shape))
            else:
                inputs.append(self._list(_numbers(xs), operands))
        return first.op(*inputs)

    def _leaf(self, twins: Twins) -> Tensor:
        """One number everywhere, a count, or 0, 1, 2..."""
        fills = {x.op.value if isinstance(x.op, Literal) else None for x in twins}
        if len(fills) == 1 and (fill := fills.pop()) is not None:
            return node("Expand", twins[0].shape, full((), fill), self._list(_shapes(twins), []))
        arrays = [x.op.array for x in twins if isinstance(x.op, Constant)]
        if len(arrays) == len(twins):
            if all(array.shape == () and array % 1 == 0 for array in arrays):
                return floats(ops.Squeeze(self._number(np.array(arrays, np.int64), [])))
            if all(np.array_equal(array, np.arange(array.size)) for array in arrays):
                return indices(self._list(_shapes(twins), []))
        raise ShapeError(_DIFFERENT)

    def _list(self, lists: Numbers, near: Sequence[Twins]) -> Tensor:
        numbers = [self._number(column, near) for column in lists.T]
        return numbers[0] if len(numbers) == 1 else ops.Concat(*numbers, axis=0)

    def _number(self, values: Numbers, near: Sequence[Twins]) -> Tensor:
        """As lengths * factor + offset, for some axes of one tensor. Only `near` and the bottoms can decide it."""
        if not np.ptp(values):
            return integers(values[:1])
        fits = []
        for twins, axes, sizes in _products([*near, *self._bottoms]):
            low, high = sizes.argmin(), sizes.argmax()
            factor = Fraction(int(values[high] - values[low]), int(sizes[high] - sizes[low]) or 1)
            offsets = {int(value) - int(size) * factor for value, size in zip(values, sizes, strict=True)}
            if offsets == {0} or (len(offsets) == len(axes) == factor.denominator == 1):
                fits.append((twins, axes, factor, int(offsets.pop())))
            elif len(axes) == 1 and np.ptp(sizes % 2) and not np.ptp(values - sizes // 2):  # from the middle
                fits.append((twins, axes, Fraction(1, 2), int(values[0] - sizes[0] // 2)))
        if not fits:
            raise ShapeError(_DIFFERENT)
        twins, axes, factor, offset = min(fits, key=lambda fit: (fit[3] != 0, fit[2] != 1))  # the simplest
        x = reduce(ops.Mul, [length(self._merge(twins), axis) for axis in axes])
        for operator, operand, neutral in (
            (ops.Mul, factor.numerator, 1),
            (ops.Div, factor.denominator, 1),
            (ops.Add, offset, 0),
        ):
            x = x if operand == neutral else operator(x, [operand])
        return x


def _operands(twins: Twins) -> list[Twins]:
    """The inputs of an operator, but for the lists of integers that differ."""
    if len(set(twins)) == 1 or not any(isinstance(x.op, Operator) for x in twins):
        return []
    if len({(repr(x.op), len(x.inputs)) for x in twins}) > 1:
        raise ShapeError(_DIFFERENT)
    inputs = zip(*(x.inputs for x in twins), strict=True)
    return [xs for xs in inputs if len(set(xs)) == 1 or not isinstance(xs[0].op, Integers)]


def _numbers(twins: Twins) -> Numbers:
    arrays = [x.op.array for x in twins if isinstance(x.op, Integers) and x.shape == (twins[0].count,)]
    if len(arrays) < len(twins):
        raise ShapeError(_DIFFERENT)
    return np.array(arrays)


def _shapes(twins: Twins) -> Numbers:
    if len({x.ndim for x in twins}) > 1:
        raise ShapeError(_DIFFERENT)
    return np.array([x.shape for x in twins], np.int64)


def _products(candidates: Sequence[Twins]) -> Iterator[tuple[Twins, tuple[int, ...], Numbers]]:
    """Each choice of the varying axes of one tensor, with the product of their lengths."""
    for twins in candidates:
        shapes = _shapes(twins)
        varying = np.flatnonzero(np.ptp(shapes, axis=0) * shapes.all(axis=0)).tolist()
        for count in range(1, len(varying) + 1):
            for axes in combinations(varying, count):
                yield twins, axes, shapes[:, axes].prod(axis=1)


def _relative(shapes: Numbers, old: Numbers) -> list[int] | None:
    """A Reshape's shape with 0 for a length that stays and -1 for what is left, if that says it all."""
    shape = [
        int(sizes[0]) if not np.ptp(sizes) else 0 if np.array_equal(sizes[:, None], old[:, axis : axis + 1]) else -1
        for axis, sizes in enumerate(shapes.T)
    ]
    return shape if shape.count(-1) < 2 and shapes.all() else None
