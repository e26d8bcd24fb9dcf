"""Arrays in a kernel: strided views that are indexed by coordinates and read and written a vector at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.records import record
from caffelite.ir.sizes import is_symbolic
from caffelite.jit.control import loop, when
from caffelite.jit.ir import code
from caffelite.jit.narrow import narrow, stored_as, widen
from caffelite.jit.scalars import Bool, Index, Int, Pointer
from caffelite.jit.simd import Bits, Mask, Vec, lane_count


class Bundle:
    """The base of dataclasses that carry a kernel's arguments. Their fields may hold run-time values."""


class Address(NamedTuple):
    """Where an argument starts: `offset` elements into a buffer. The kernel receives a Pointer in its place."""

    buffer: Hashable
    offset: int
    dtype: DType = FLOAT


@record
class Lanes:
    """A vector's worth of neighbouring positions on an axis. At an edge, only the first `count` of them exist."""

    start: Index
    count: Index | None = None
    skipped: Index | None = None
    """How many of those lie before the axis begins."""

    @property
    def mask(self) -> Mask:
        mask = Mask.first(lane_count() if self.count is None else self.count)
        return mask if self.skipped is None else mask & ~Mask.first(self.skipped)


def vectors(start: Index, stop: Index, *, whole: bool = False) -> Iterator[Lanes]:
    """Loop from `start` to `stop` by vectors. Unless they are known to come out `whole`, a masked one follows."""
    left_over = 0 if whole else (stop - start) % lane_count()
    for position in loop(start, stop - left_over, lane_count()):
        yield Lanes(position)
    if isinstance(left_over, Int):
        with when(left_over > 0):
            yield Lanes(stop - left_over, left_over)
    elif left_over:
        yield Lanes(stop - left_over, left_over)


@record
class View(Bundle):
    """Floats in memory. Nothing checks bounds here: shapes are validated before a kernel is launched."""

    start: Pointer | Address
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    dtype: DType = FLOAT

    @property
    def pointer(self) -> Pointer:
        assert isinstance(self.start, Pointer), "a view can be used only inside a kernel"
        return self.start

    def __getitem__(self, index: Index | tuple[Index, ...]) -> View:
        """The part at these coordinates on the leading axes."""
        coordinates = index if isinstance(index, tuple) else (index,)
        pointer = self.pointer
        for coordinate, stride in zip(coordinates, self.strides[: len(coordinates)], strict=True):
            if not _is(stride, 0):
                pointer = pointer.advanced(coordinate * stride, self._stored)
        return View(pointer, self.shape[len(coordinates) :], self.strides[len(coordinates) :], self.dtype)

    def shifted(self, *counts: Index) -> View:
        """This view, starting that many places further along its first axes."""
        return replace(self, start=self[counts].pointer)

    def transposed(self, *axes: int) -> View:
        return View(self.start, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.dtype)

    def fixing(self, sizes: Mapping[int, int] = {}, strides: Mapping[int, int] = {}) -> View:
        """An argument with some sizes or strides, by axis, compiled into the kernel, unless they vary."""
        shape, steps = list(self.shape), list(self.strides)
        for numbers, fixed in (shape, sizes), (steps, strides):
            for axis, number in fixed.items():
                if not is_symbolic(number):
                    numbers[axis] = int(number)
        return View(self.start, tuple(shape), tuple(steps), self.dtype)

    def only_if(self, condition: Bool, otherwise: View) -> View:
        """This view or another with the same strides, chosen without a branch."""
        return replace(self, start=condition.select(self.pointer, otherwise.pointer))

    def varies_along(self, axis: int) -> bool:
        return not _is(self.strides[axis], 0)

    def splat(self) -> Vec:
        """The first element, in every lane."""
        if self.dtype == FLOAT:
            return self.word()
        scalar, n = code().fetch(f"load {self._stored}, {self.pointer}"), lane_count()
        single = code().compute(f"bitcast {self._stored} {scalar} to <1 x {self._stored}>")
        spread = (
            f"shufflevector <1 x {self._stored}> {single}, <1 x {self._stored}> poison, <{n} x i32> zeroinitializer"
        )
        return widen(self.dtype, code().compute(spread))

    def word(self) -> Vec:
        """A float's worth of the first bytes, as they are, in every lane."""
        return Vec.splat(code().fetch(f"load {Vec.element()}, {self.pointer}, align 1"))

    def load(self, lanes: Lanes) -> Vec:
        """A vector from a view with one axis. Lanes beyond the edge are not read: in floats, they are zero."""
        (stride,), vector = self.strides, f"<{lane_count()} x {self._stored}>"
        if _is(stride, 0):
            return self.splat()
        if _is(stride, 1) and lanes.count is None:
            raw = code().fetch(f"load {vector}, {self[lanes.start].pointer}, align 1")
        else:
            name, where = self._masked("load", "gather", lanes)
            raw = code().fetch(code().intrinsic(name, vector, where, "i32 1", lanes.mask, f"{vector} zeroinitializer"))
        return widen(self.dtype, raw)

    def store(self, lanes: Lanes, value: Vec) -> None:
        (stride,) = self.strides
        raw = f"<{lane_count()} x {self._stored}> {narrow(self.dtype, value)}"
        if _is(stride, 1) and lanes.count is None:
            code().do(f"store {raw}, {self[lanes.start].pointer}, align 1")
        else:
            name, where = self._masked("store", "scatter", lanes)
            code().do(code().intrinsic(name, "void", raw, where, "i32 1", lanes.mask))

    def put(self, value: Vec) -> None:
        """Store lane 0 as the first element of a view of floats."""
        scalar = code().compute(f"extractelement {value}, i32 0")
        code().do(f"store {Vec.element()} {scalar}, {self.pointer}")

    @property
    def address(self) -> Int:
        return Int(code().compute(f"ptrtoint {self.pointer} to i64"))

    @property
    def is_aligned(self) -> Bool:
        """Whether it starts at a multiple of a vector's size."""
        return (self.address % _vector_bytes()).equals(0)

    def stream(self, lanes: Lanes, value: Vec) -> None:
        """Store a whole, aligned vector of floats past the caches. Other threads are sure to see it after `fence`."""
        code().do(f"store {value}, {self[lanes.start].pointer}, align {_vector_bytes()}, !nontemporal !{{i32 1}}")

    def prefetch(self, *, nearest: bool = False) -> None:
        """Ask for the first element's cache line to be brought into L2, or L1. Any address is allowed."""
        code().do(code().intrinsic("prefetch.p0", "void", self.pointer, "i32 0", f"i32 {2 + nearest}", "i32 1"))

    @property
    def _stored(self) -> str:
        return stored_as(self.dtype)

    def _masked(self, contiguous: str, strided: str, lanes: Lanes) -> tuple[str, str]:
        """The intrinsic that reaches these lanes, and its address argument."""
        n, first = lane_count(), self[lanes.start].pointer
        kind = f"v{n}{code().target.dtype.name if self.dtype == FLOAT else self._stored}"
        if _is(self.strides[0], 1):
            return f"masked.{contiguous}.{kind}.p0", str(first)
        pointers = code().compute(f"getelementptr {self._stored}, {first}, {Bits.lane_numbers() * self.strides[0]}")
        return f"masked.{strided}.{kind}.v{n}p0", f"<{n} x ptr> {pointers}"


def fence() -> None:
    """Finish all stores before going on."""
    code().do("fence seq_cst")


def _vector_bytes() -> int:
    return lane_count() * code().target.dtype.itemsize


def _is(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number
