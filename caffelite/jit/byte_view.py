"""Arrays of bytes in a kernel. In a vector, each byte is widened to a lane of Bits."""

from __future__ import annotations

from caffelite.ir.records import record
from caffelite.jit.ir import code
from caffelite.jit.scalars import Index, Int, Pointer
from caffelite.jit.simd import Bits, lane_count
from caffelite.jit.views import Lanes


@record
class ByteView:
    pointer: Pointer

    def at(self, index: Index) -> ByteView:
        return ByteView(self.pointer.advanced(index, "i8"))

    def __getitem__(self, index: Index) -> Int:
        byte = code().fetch(f"load i8, {self.at(index).pointer}")
        return Int(code().compute(f"zext i8 {byte} to i64"))

    def __setitem__(self, index: Index, value: Int) -> None:
        code().do(f"store i8 {code().compute(f'trunc {value} to i8')}, {self.at(index).pointer}")

    def copy_from(self, source: ByteView, count: int) -> None:
        """Copy a few bytes as one word."""
        word = code().fetch(f"load i{8 * count}, {source.pointer}, align 1")
        code().do(f"store i{8 * count} {word}, {self.pointer}, align 1")

    def load(self, lanes: Lanes) -> Bits:
        n, where = lane_count(), self.at(lanes.start).pointer
        vector = f"<{n} x i8>"
        if lanes.count is None:
            read = f"load {vector}, {where}, align 1"
        else:
            read = code().intrinsic(f"masked.load.v{n}i8.p0", vector, where, "i32 1", lanes.mask, f"{vector} poison")
        return Bits(code().compute(f"zext {vector} {code().fetch(read)} to {Bits('').type}"))

    def store(self, lanes: Lanes, value: Bits) -> None:
        n, where = lane_count(), self.at(lanes.start).pointer
        vector = f"<{n} x i8> {code().compute(f'trunc {value} to <{n} x i8>')}"
        if lanes.count is None:
            code().do(f"store {vector}, {where}, align 1")
        else:
            code().do(code().intrinsic(f"masked.store.v{n}i8.p0", "void", vector, where, "i32 1", lanes.mask))

    def gather(self, offsets: Bits, lanes: Lanes) -> Bits:
        """The four bytes at each offset, the first of them lowest."""
        n = lane_count()
        pointers = f"<{n} x ptr> {code().compute(f'getelementptr i8, {self.pointer}, {offsets}')}"
        name = f"masked.gather.v{n}i32.v{n}p0"
        return Bits(code().fetch(code().intrinsic(name, offsets.type, pointers, "i32 1", lanes.mask, Bits.of(0))))
