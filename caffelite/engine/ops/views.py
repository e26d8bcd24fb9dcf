"""Ops that only rearrange elements. A back end makes them views, or has results written in the right place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from numbers import Integral

from caffelite.engine.ops.leaves import Literal, full
from caffelite.engine.ops.pointwise import leading_order, sum_to
from caffelite.engine.tensor import Op, Order, Shape, Tensor, canonical_axis, plain
from caffelite.errors import ShapeError
from caffelite.jit.elements import Element
from caffelite.kernels.region import Region
from caffelite.kernels.window import Window

Ranges = tuple[range, ...]


class ViewOp(Op):
    def view(self, x: Region) -> Region | None:
        """The result as a part of the input's memory, or None if this input's strides do not allow that."""
        raise NotImplementedError

    def result_element(self, *inputs: Tensor) -> Element | None:
        return inputs[0].element

    def changes(self, x: Tensor) -> bool:
        return self.result_shape(x) != x.shape

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        if not self.changes(x):
            return x
        return full(self.result_shape(x), x.op.value) if isinstance(x.op, Literal) else None


@dataclass(frozen=True)
class Reshape(ViewOp):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        if prod(self.shape) != inputs[0].count or min(self.shape, default=0) < 0:
            raise ShapeError(f"shape {inputs[0].shape} cannot be reshaped to {self.shape}")
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        (x,) = inputs
        view = None if x.order == plain(x.ndim) else self.view(Region.dense(None, x.shape, x.order))
        return plain(len(shape)) if view is None else view.order

    def view(self, x: Region) -> Region | None:
        return x.reshaped(self.shape)

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return self(*inputs[0].inputs) if isinstance(inputs[0].op, Reshape) else super().simplify(*inputs)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [dy.reshape(*inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(ViewOp):
    axes: tuple[int, ...]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([inputs[0].shape[axis] for axis in self.axes])

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return tuple(map(self.axes.index, inputs[0].order))

    def view(self, x: Region) -> Region:
        return x.transposed(self.axes)

    def changes(self, x: Tensor) -> bool:
        return self.axes != plain(x.ndim)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [dy.transpose(*map(self.axes.index, range(y.ndim)))]


@dataclass(frozen=True)
class Slice(ViewOp):
    ranges: Ranges

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple(map(len, self.ranges))

    def view(self, x: Region) -> Region:
        return x.sliced(self.ranges)

    def changes(self, x: Tensor) -> bool:
        return self.ranges != tuple(map(range, x.shape))

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [embed(dy, inputs[0].shape, self.ranges)]


@dataclass(frozen=True)
class Broadcast(ViewOp):
    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        if any(old not in (1, new) for old, new in zip(inputs[0].shape, self.shape, strict=True)):
            raise ShapeError(f"shape {inputs[0].shape} cannot be broadcast to {self.shape}")
        return self.shape

    def view(self, x: Region) -> Region:
        return x.broadcast(self.shape)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [sum_to(dy, inputs[0].shape)]


@dataclass(frozen=True)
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

    def view(self, x: Region) -> Region:
        shape, strides = list(x.shape), list(x.strides)
        for axis, (window, outputs) in enumerate(zip(self.windows, self.outputs, strict=True), self.axis):
            shape[axis], strides[axis] = outputs, x.strides[axis] * window.stride
            shape.append(window.size)
            strides.append(x.strides[axis] * window.dilation)
        return x._replace(shape=tuple(shape), strides=tuple(strides))

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        """One axis at a time, each tap goes back to the cells that it came from."""
        for axis, window in reversed(list(enumerate(self.windows, self.axis))):
            *sizes, _ = dy.shape
            shape, terms = (*sizes[:axis], inputs[0].shape[axis], *sizes[axis + 1 :]), []
            for tap in range(window.size):
                place = list(map(range, sizes))
                place[axis] = range(tap * window.dilation, shape[axis], window.stride)[: sizes[axis]]
                terms.append(embed(dy[..., tap : tap + 1].reshape(*sizes), shape, tuple(place)))
            dy = sum(terms[1:], terms[0])
        return [dy]


@dataclass(frozen=True)
class Assemble(Op):
    """A tensor pieced together from its inputs, whose places cover it exactly: a concatenation, padding or the like."""

    shape: Shape
    places: tuple[Ranges, ...]

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return leading_order(len(shape), [x for x in inputs if not isinstance(x.op, Literal)] or inputs)

    def result_element(self, *inputs: Tensor) -> Element | None:
        elements = {x.element for x in inputs if not (isinstance(x.op, Literal) and x.op.value == 0)}
        return elements.pop() if len(elements) == 1 else None

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return inputs[0] if self.places == (tuple(map(range, self.shape)),) else None

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [Slice(place)(dy) for place in self.places]


def indexed(x: Tensor, index: tuple[object, ...]) -> Tensor:
    """NumPy's basic indexing: slices, integers, `...` and None."""
    gaps = [n for n, part in enumerate(index) if part is ...]
    missing = x.ndim - sum(part is not None and part is not ... for part in index)
    if missing < 0 or len(gaps) > 1:
        raise ShapeError(f"index {index} does not fit shape {x.shape}")
    gap = gaps[0] if gaps else len(index)
    ranges: list[range] = []
    shape: list[int] = []
    for part in *index[:gap], *[slice(None)] * missing, *index[gap + 1 :]:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            ranges.append(range(x.shape[len(ranges)])[part])
            shape.append(len(ranges[-1]))
        elif isinstance(part, Integral) and not isinstance(part, bool):
            size, place = x.shape[len(ranges)], int(part)
            if not -size <= place < size:
                raise ShapeError(f"index {place} is out of range on axis {len(ranges)} of shape {x.shape}")
            ranges.append(range(place % size, place % size + 1))
        else:
            raise TypeError(f"a tensor takes slices, integers, ... and None as indices, not {part!r}: see `gather`")
    return Slice(tuple(ranges))(x).reshape(*shape)


def assemble(shape: Shape, parts: Sequence[tuple[Ranges, Tensor]]) -> Tensor:
    parts = [(place, x) for place, x in parts if x.count]
    return Assemble(shape, tuple(place for place, _ in parts))(*[x for _, x in parts]) if parts else full(shape, 0)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0].shape
    axis = canonical_axis(axis, first)
    before, after = first[:axis], first[axis + 1 :]
    if any(x.ndim != len(first) or x.shape != (*before, x.shape[axis], *after) for x in tensors):
        raise ShapeError(f"shapes must be the same except on axis {axis}")
    ends = list(accumulate(x.shape[axis] for x in tensors))
    places = [
        (*map(range, before), range(end - x.shape[axis], end), *map(range, after))
        for x, end in zip(tensors, ends, strict=True)
    ]
    return assemble((*before, ends[-1], *after), list(zip(places, tensors, strict=True)))


def embed(x: Tensor, shape: Shape, place: Ranges, fill: float = 0.0) -> Tensor:
    """x at its place in a larger tensor, which holds `fill` elsewhere."""
    if not x.count:
        return full(shape, fill)
    parts = [(place, x)]
    for axis, taken in enumerate(place):
        low, high, step = min(taken[0], taken[-1]), max(taken[0], taken[-1]), abs(taken.step) if len(taken) > 1 else 1
        for gap in range(low), range(high + 1, shape[axis]), *(range(low + n, high, step) for n in range(1, step)):
            if gap:
                slab = *place[:axis], gap, *map(range, shape[axis + 1 :])
                parts.append((slab, full(tuple(map(len, slab)), fill)))
    return assemble(shape, parts)


def superpose(a: Tensor, b: Tensor) -> Tensor:
    """a + b. Neighbours that are embedded in zeros, as the gradients of slices are, are just put side by side."""
    first, second = _embedded(a), _embedded(b)
    if first and second:
        (place, x), (other, y) = first, second
        apart = [axis for axis in range(a.ndim) if place[axis] != other[axis]]
        if len(apart) == 1:
            (axis,) = apart
            if place[axis].start > other[axis].start:
                (place, x), (other, y) = second, first
            if place[axis].stop == other[axis].start and place[axis].step == other[axis].step == 1:
                both = *place[:axis], range(place[axis].start, other[axis].stop), *place[axis + 1 :]
                return embed(concatenate([x, y], axis), a.shape, both)
    return a + b


def _embedded(x: Tensor) -> tuple[Ranges, Tensor] | None:
    """The place and the content, if x is something embedded in zeros."""
    if isinstance(x.op, Assemble) and all(isinstance(gap.op, Literal) and not gap.op.value for gap in x.inputs[1:]):
        return x.op.places[0], x.inputs[0]
    return None


def pad(x: Tensor, axis: int, before: Sequence[int], sizes: Sequence[int], fill: float = 0.0) -> Tensor:
    """Give the axes from `axis` on these sizes, with x shifted by `before`. What falls outside is cut off."""
    shape, kept, place = list(x.shape), list(map(range, x.shape)), list(map(range, x.shape))
    for a, (shift, size) in enumerate(zip(before, sizes, strict=True), axis):
        shape[a], place[a] = size, range(max(shift, 0), min(shift + x.shape[a], size))
        kept[a] = range(place[a].start - shift, place[a].stop - shift)
    return embed(Slice(tuple(kept))(x), tuple(shape), tuple(place), fill)


def slide(x: Tensor, windows: Sequence[Window], outputs: Shape, *, axis: int = 2, fill: float = 0.0) -> Tensor:
    """Every tap of every window, as in `Slide`, with `fill` where a tap is outside x."""
    reaches = [window.reach(count) for window, count in zip(windows, outputs, strict=True)]
    return Slide(axis, tuple(windows), outputs)(pad(x, axis, [window.pad for window in windows], reaches, fill))
