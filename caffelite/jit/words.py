"""Arrays of 64-bit words in a kernel: how arguments arrive, and what threads synchronise on."""

from __future__ import annotations

from caffelite.ir.records import record
from caffelite.jit.ir import code
from caffelite.jit.scalars import Bool, Index, Int, Pointer, Traced


@record
class Words:
    """`read`, `write`, `add` and `exchange` are atomic; indexing is not."""

    pointer: Pointer

    def at(self, index: Index) -> Words:
        return Words(self.pointer.advanced(index, "i64"))

    def constant(self, index: Index) -> Int:
        """A word that does not change while the function runs, so LLVM may read it again instead of keeping it."""
        return Int(code().compute(f"load i64, {self.at(index).pointer}, !invariant.load !0"))

    def __getitem__(self, index: Index) -> Int:
        return Int(code().fetch(f"load i64, {self.at(index).pointer}"))

    def __setitem__(self, index: Index, value: Index) -> None:
        code().do(f"store {Int.of(value)}, {self.at(index).pointer}")

    def read(self, index: Index = 0) -> Int:
        return Int(code().fetch(f"load atomic i64, {self.at(index).pointer} acquire, align 8"))

    def write(self, index: Index, value: Index) -> None:
        code().do(f"store atomic {Int.of(value)}, {self.at(index).pointer} release, align 8")

    def add(self, index: Index, amount: Index) -> None:
        code().fetch(f"atomicrmw add {self.at(index).pointer}, {Int.of(amount)} acq_rel")

    def exchange(self, expected: Int, new: Int) -> Bool:
        """Replace the first word if it is as expected, and tell whether it was."""
        outcome = code().fetch(f"cmpxchg {self.pointer}, {expected}, {new} acq_rel acquire")
        return Bool(code().fetch(f"extractvalue {{i64, i1}} {outcome}, 1"))


def pointer_to(address: Int) -> Pointer:
    return Pointer(code().compute(f"inttoptr {address} to ptr"))


def call(address: Int, *arguments: Traced) -> None:
    code().do(f"call void {pointer_to(address).name}({', '.join(map(str, arguments))})")


def pause() -> None:
    """Tell the core that it is in a waiting loop."""
    if code().target.triple.startswith("x86_64"):
        code().do(code().intrinsic("x86.sse2.pause", "void"))
    elif code().target.triple.startswith(("aarch64", "arm64")):
        code().do(code().intrinsic("aarch64.hint", "void", "i32 1"))
