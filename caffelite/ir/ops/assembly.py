"""Taking tensors apart and piecing them together: slices, concatenation, padding and sliding windows.

Each is the other's gradient. A back end has the parts of a whole written where they belong, and so copies nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate, repeat
from numbers import Integral
from typing import Any, NamedTuple

from caffelite.errors import ShapeError
from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.ops.leaves import Literal, full
from caffelite.ir.ops.pointwise import leading_order, unfoldable
from caffelite.ir.ops.views import Reshape, ViewOp
from caffelite.ir.records import record
from caffelite.ir.sizes import Size, ceil_div, larger, loosely, same, same_shape, smaller
from caffelite.ir.tensor import Op, Order, Shape, Tensor, canonical_axis, method
from caffelite.ir.window import Window


class Range(NamedTuple):
    """Evenly spaced places on an axis. Unlike Python's `range`, it can hold Sizes."""

    start: int
    length: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.length - 1) * self.step


Ranges = tuple[Range, ...]


def whole(shape: Sequence[int]) -> Ranges:
    return tuple([Range(0, size) for size in shape])


def is_whole(ranges: Ranges, shape: Shape) -> bool:
    """Whether the ranges are all of the shape, at every size."""
    return all(same(r.start, 0) and r.step == 1 and same(r.length, size) for r, size in zip(ranges, shape, strict=True))


def _lets_reshapes_merge(x: Tensor, ranges: Ranges, shape: Shape) -> bool:
    """Whether x is a Reshape, and the ranges are all of the shape at this size, which takes a guard.

    A later Reshape then merges with x. That can change its layout, and so the order in which a sum takes its terms.
    """
    return isinstance(x.op, Reshape) and ranges == whole(shape)


@record
class Slice(ViewOp):
    ranges: Ranges

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([part.length for part in self.ranges])

    def changes(self, x: Tensor) -> bool:
        return not is_whole(self.ranges, x.shape)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        shape = inputs[0].shape
        return [dy if _lets_reshapes_merge(dy, self.ranges, shape) else embed(dy, shape, self.ranges)]


@record
class Slide(ViewOp):
    """Windows that lie inside the input. The axes from `axis` on count outputs, and one axis of taps each is added."""

    axis: int
    windows: tuple[Window, ...]
    outputs: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        shape, end = inputs[0].shape, self.axis + len(self.windows)
        return (*shape[: self.axis], *self.outputs, *shape[end:], *(window.size for window in self.windows))

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        *outer, inner = inputs[0].order
        return (*outer, *range(inputs[0].ndim, len(shape)), inner)

    def changes(self, x: Tensor) -> bool:
        return bool(self.windows)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        """One axis at a time, each tap goes back to the cells that it came from."""
        for axis, window in reversed(list(enumerate(self.windows, self.axis))):
            *sizes, _ = dy.shape
            shape, terms = (*sizes[:axis], inputs[0].shape[axis], *sizes[axis + 1 :]), []
            for tap in range(window.size):
                place = list(whole(sizes))
                place[axis] = Range(tap * window.dilation, sizes[axis], window.stride)
                terms.append(embed(dy[..., tap], shape, tuple(place)))
            dy = sum(terms[1:], terms[0])
        return [dy]


@record
class Assemble(Op):
    """A tensor pieced together from its inputs, whose places cover it exactly: a concatenation, padding or the like."""

    shape: Shape
    places: tuple[Ranges, ...]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return leading_order(len(shape), [x for x in inputs if not isinstance(x.op, Literal)] or inputs)

    def result_dtype(self, *inputs: Tensor) -> DType:
        dtypes = {x.dtype for x in inputs if not (isinstance(x.op, Literal) and x.op.value == 0)}
        return dtypes.pop() if len(dtypes) == 1 else FLOAT

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return inputs[0] if len(inputs) == 1 and is_whole(self.places[0], self.shape) else None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [Slice(place)(dy) for place in self.places]


@method("__getitem__")
def indexed(x: Tensor, index: Any) -> Tensor:
    """NumPy's basic indexing: slices, integers, `...` and None."""
    index = index if isinstance(index, tuple) else (index,)
    gaps = [n for n, part in enumerate(index) if part is ...]
    missing = x.ndim - sum(part is not None and part is not ... for part in index)
    if missing < 0 or len(gaps) > 1:
        raise ShapeError(f"index {index} does not fit shape {x.shape}")
    gap = gaps[0] if gaps else len(index)
    ranges: list[Range] = []
    shape: list[int] = []
    for part in *index[:gap], *[slice(None)] * missing, *index[gap + 1 :]:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            ranges.append(_range(part, x.shape[len(ranges)]))
            shape.append(ranges[-1].length)
        elif isinstance(part, Integral) and not isinstance(part, bool):
            size, place = x.shape[len(ranges)], _whole_number(part)
            if not -size <= place < size:
                raise ShapeError(f"index {place} is out of range on axis {len(ranges)} of shape {x.shape}")
            ranges.append(Range(place + size if place < 0 else place, 1))
        else:
            raise TypeError(f"a tensor takes slices, integers, ... and None as indices, not {part!r}: see `gather`")
    if _lets_reshapes_merge(x, tuple(ranges), x.shape):
        return x.reshape(*shape)
    return Slice(tuple(ranges))(unfoldable(x)).reshape(*shape)


@method()
def along(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A slice of one axis."""
    return x[(*[slice(None)] * canonical_axis(axis, x.shape), slice(start, stop))]


def _whole_number(number: Any) -> int:
    return number if isinstance(number, Size) else operator.index(number)


def _range(part: slice, size: int) -> Range:
    """As `range(size)[part]`."""
    step = slice(None, None, part.step).indices(0)[2]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> int:
        place = default if bound is None else _whole_number(bound) + (size if bound < 0 else 0)
        return min(max(place, low), high)

    first, end = (low, high) if step > 0 else (high, low)
    start, stop = clamped(part.start, first), clamped(part.stop, end)
    return Range(start, max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0), step)


def assemble(shape: Shape, parts: Sequence[tuple[Ranges, Tensor]]) -> Tensor:
    parts = [(place, x) for place, x in parts if not same(x.count, 0)]
    return Assemble(shape, tuple(place for place, _ in parts))(*[x for _, x in parts]) if parts else full(shape, 0)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0].shape
    axis = canonical_axis(axis, first)
    before, after = first[:axis], first[axis + 1 :]
    if any(x.ndim != len(first) or x.shape != (*before, x.shape[axis], *after) for x in tensors):
        raise ShapeError(f"shapes must be the same except on axis {axis}")
    *starts, size = accumulate((x.shape[axis] for x in tensors), initial=0)
    places = [(*whole(before), Range(at, x.shape[axis]), *whole(after)) for x, at in zip(tensors, starts, strict=True)]
    return assemble((*before, size, *after), list(zip(places, tensors, strict=True)))


def embed(x: Tensor, shape: Shape, place: Ranges, fill: float = 0.0) -> Tensor:
    """x at its place in a larger tensor, which holds `fill` elsewhere."""
    if same(x.count, 0):
        return full(shape, fill)
    parts = [(place, x)]
    for axis, taken in enumerate(place):
        low, high = (taken.start, taken.last) if taken.step > 0 else (taken.last, taken.start)
        step = 1 if same(taken.length, 1) else abs(taken.step)
        between = [Range(low + n, taken.length - 1, step) for n in range(1, step)]
        for gap in Range(0, low), Range(high + 1, shape[axis] - high - 1), *between:
            if not same(gap.length, 0):
                slab = *place[:axis], gap._replace(length=loosely(gap.length)), *whole(shape[axis + 1 :])
                parts.append((slab, full(tuple([part.length for part in slab]), fill)))
    return assemble(shape, parts)


def superpose(a: Tensor, b: Tensor) -> Tensor:
    """a + b. Neighbours that are embedded in zeros, as the gradients of slices are, are just put side by side."""
    first, second = _embedded(a), _embedded(b)
    if first and second:
        apart = [axis for axis in range(a.ndim) if first[0][axis] != second[0][axis]]
        for (place, x), (other, y) in ((first, second), (second, first)) if len(apart) == 1 else ():
            (axis,) = apart
            left, right = place[axis], other[axis]
            if left.step == right.step == 1 and left.last + 1 == right.start:
                both = *place[:axis], Range(left.start, left.length + right.length), *place[axis + 1 :]
                return embed(concatenate([x, y], axis), a.shape, both)
    return a + b


def _embedded(x: Tensor) -> tuple[Ranges, Tensor] | None:
    """The place and the content, if x is something embedded in zeros."""
    if isinstance(x.op, Assemble) and all(isinstance(gap.op, Literal) and not gap.op.value for gap in x.inputs[1:]):
        return x.op.places[0], x.inputs[0]
    return None


def pad(x: Tensor, axis: int, before: Sequence[int], sizes: Sequence[int], fill: float = 0.0) -> Tensor:
    """Give the axes from `axis` on these sizes, with x shifted by `before`. What falls outside is cut off."""
    if all(map(same, before, repeat(0))) and same_shape(sizes, x.shape[axis : axis + len(sizes)]):
        return unfoldable(x)
    shape, kept, place = list(x.shape), list(whole(x.shape)), list(whole(x.shape))
    for a, (shift, size) in enumerate(zip(before, sizes, strict=True), axis):
        start = larger(shift, 0)
        length = larger(smaller(shift + x.shape[a], size) - start, 0)
        shape[a], place[a], kept[a] = size, Range(start, length), Range(start - shift, length)
    return embed(Slice(tuple(kept))(unfoldable(x)), tuple(shape), tuple(place), fill)


def slide(x: Tensor, windows: Sequence[Window], outputs: Shape, *, axis: int = 2, fill: float = 0.0) -> Tensor:
    """Every tap of every window, as in `Slide`, with `fill` where a tap is outside x."""
    axes = zip(windows, outputs, x.shape[axis:], strict=False)
    sizes = [larger(size + window.pad, window.reach(count)) for window, count, size in axes]
    return Slide(axis, tuple(windows), outputs)(pad(x, axis, [window.pad for window in windows], sizes, fill))
