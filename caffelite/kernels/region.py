"""Where an array will lie in memory, as known when a pass is planned."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.ops.assembly import Ranges
from caffelite.ir.sizes import Size, hint, larger, same, same_shape, settled, settled_shape
from caffelite.ir.window import Window
from caffelite.jit import Address, View, runtime

Shape = tuple[int, ...]


class Region(NamedTuple):
    """A strided part of a buffer, measured in its elements. Its numbers may be Sizes, which it never guards."""

    buffer: Hashable
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType = FLOAT

    @staticmethod
    def dense(buffer: Hashable, shape: Shape, order: Sequence[int] | None = None, dtype: DType = FLOAT) -> Region:
        """A whole buffer, with the axes nested in `order` from the outermost in."""
        shape, strides, stride = settled_shape(shape), [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            size = shape[axis]
            strides[axis], stride = stride, stride * (larger(size, 1) if type(size) is Size else size or 1)
        return Region(buffer, 0, shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        depths = [(-abs(hint(stride)), same(size, 1)) for size, stride in zip(self.shape, self.strides, strict=True)]
        return tuple(sorted(range(len(depths)), key=depths.__getitem__))

    def coincides(self, other: Region) -> bool:
        """Whether each element is in the same place in both."""
        if (self.buffer, self.dtype) != (other.buffer, other.dtype):
            return False
        if not same(self.offset, other.offset) or not same_shape(self.shape, other.shape):
            return False
        return all(same(n, 1) or same(a, b) for n, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    def transposed(self, axes: Sequence[int]) -> Region:
        """These axes in this order. An axis that is left out is fixed at 0."""
        shape, strides = self.shape, self.strides
        return Region(
            self.buffer, self.offset, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]), self.dtype
        )

    def sliced(self, ranges: Ranges) -> Region:
        offset = self.offset + sum(part.start * stride for part, stride in zip(ranges, self.strides, strict=True))
        strides = tuple(part.step * stride for part, stride in zip(ranges, self.strides, strict=True))
        return Region(self.buffer, offset, tuple([settled(part.length) for part in ranges]), strides, self.dtype)

    def broadcast(self, shape: Shape) -> Region:
        if not self.shape:
            return Region(self.buffer, self.offset, shape, (0,) * len(shape), self.dtype)
        strides = tuple([0 if same(size, 1) else stride for size, stride in zip(self.shape, self.strides, strict=True)])
        return Region(self.buffer, self.offset, shape, strides, self.dtype)

    def reshaped(self, shape: Shape) -> Region | None:
        """The same elements in the same row-major order, or None if strides cannot express that."""
        if same(self.size, 0):
            return Region.dense(self.buffer, shape, dtype=self.dtype)
        (merged,) = coalesced([self], 0, len(self.shape))
        runs, strides, taken = list(zip(merged.shape, merged.strides, strict=True)), [], 1
        for size in reversed(shape):
            if len(runs) > 1 and same(taken, runs[-1][0]):
                runs.pop()
                taken = 1
            strides.append(runs[-1][1] * taken)
            taken *= size
        if len(runs) > 1:
            return None
        return Region(self.buffer, self.offset, settled_shape(shape), tuple(reversed(strides)), self.dtype)

    def slid(self, axis: int, windows: Sequence[Window], outputs: Shape) -> Region:
        """The axes from `axis` on count the windows' outputs, and one axis of taps is added for each."""
        shape, strides = list(self.shape), list(self.strides)
        for number, (window, count) in enumerate(zip(windows, outputs, strict=True), axis):
            shape[number], strides[number] = settled(count), self.strides[number] * window.stride
            shape.append(settled(window.size))
            strides.append(self.strides[number] * window.dilation)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def split(self, axis: int, sizes: Shape) -> Region:
        """One axis as several."""
        strides = tuple(self.strides[axis] * stride for stride in Region.dense(None, sizes).strides)
        return self._replace(
            shape=self.shape[:axis] + sizes + self.shape[axis + 1 :],
            strides=self.strides[:axis] + strides + self.strides[axis + 1 :],
        )

    def loose_view(self, rank: int) -> View:
        """A view with at least `rank` axes and nothing fixed about the outer ones, so that few kernels serve all."""
        extra = max(rank - len(self.shape), 0)
        view = self._replace(shape=(1,) * extra + self.shape, strides=(0,) * extra + self.strides).view()
        return View(
            view.start, view.shape, (*map(runtime, (0,) * extra + self.strides[:-1]), view.strides[-1]), self.dtype
        )

    def view(self) -> View:
        """This region as a kernel's argument, which fixes only what is broadcast and whether vectors are contiguous."""
        strides: list[int] = [0 if same(stride, 0) else runtime(stride) for stride in self.strides]
        if strides and not same(strides[-1], 0) and (same(strides[-1], 1) or same(self.shape[-1], 1)):
            strides[-1] = 1
        return View(
            Address(self.buffer, self.offset, self.dtype),
            tuple(map(runtime, self.shape)),
            tuple(strides),
            self.dtype,
        )


def coalesced(regions: Sequence[Region], start: int, stop: int) -> list[Region]:
    """Regions with axes `start` to `stop` merged as far as all of them allow, but into one axis at least."""
    sizes: list[int] = []
    merged: list[list[int]] = []  # for each merged axis, every region's stride
    for axis in range(start, stop):
        size, strides = regions[0].shape[axis], [region.strides[axis] for region in regions]
        if same(size, 1):
            continue
        if merged and same_shape(merged[-1], [stride * size for stride in strides]):
            size *= sizes.pop()
            merged.pop()
        sizes.append(size)
        merged.append(strides)
    if not sizes:
        sizes, merged = [1], [[region.strides[stop - 1] if stop > start else 1 for region in regions]]
    return [
        Region(buffer, offset, (*shape[:start], *sizes, *shape[stop:]), (*old[:start], *new, *old[stop:]), dtype)
        for (buffer, offset, shape, old, dtype), new in zip(regions, zip(*merged, strict=True), strict=True)
    ]
