"""Loops, branches and variables in a kernel.

`for i in loop(n)` traces its body once and emits a loop; a `for` over Python's `range` unrolls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic

from caffelite.jit.ir import code
from caffelite.jit.scalars import Bool, Index, Int, T

Span = tuple[Index, Index]


class Var(Generic[T]):
    """A value that loops and branches can change. It lives in a register."""

    def __init__(self, start: T) -> None:
        self._class, self._type = type(start), start.type
        self._slot = code().local(start.type)
        self.value = start

    @property
    def value(self) -> T:
        return self._class(code().fetch(f"load {self._type}, ptr {self._slot}"))

    @value.setter
    def value(self, new: T) -> None:
        code().do(f"store {new}, ptr {self._slot}")


@contextmanager
def when(condition: Bool | bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    after = code().label()
    code().branch(condition if isinstance(condition, Bool) else Bool("false"), after)
    with code().scope():
        yield
    code().enter(after)


@contextmanager
def repeating() -> Iterator[Callable[[Bool], None]]:
    """Run the block again and again. It is given a function that leaves the loop unless a condition holds."""
    again, after = code().label(), code().label()
    code().enter(again)
    with code().scope():
        yield lambda condition: code().branch(condition, after)
    code().do(f"br label %{again}\n{after}:")


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
    """Like `range`, upwards."""
    if stop is None:
        start, stop = 0, start
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
        yield from range(start, stop, step)
        return
    counter = Var(Int.of(start))
    with when(Int.of(start) < stop), repeating() as go_on_if:
        index = counter.value
        yield index
        counter.value = index + step
        go_on_if(index + step < stop)


def in_order() -> None:
    """Keep LLVM from moving later loads up, where they would crowd sums out of registers. It emits no instruction."""
    code().do('fence syncscope("singlethread") seq_cst')


def set_bits(word: Int) -> Iterator[Int]:
    """Loop over the positions of a word's ones, from the lowest up."""
    rest = Var(word)
    with when(~word.equals(0)), repeating() as go_on_if:
        bits = rest.value
        yield Int(code().compute(code().intrinsic("cttz.i64", "i64", bits, "i1 true")))
        rest.value = bits & (bits - 1)
        go_on_if(~rest.value.equals(0))


def sweep(spans: Sequence[Span]) -> Iterator[tuple[Index, ...]]:
    """Nested loops, each from a span's start to its stop."""
    if not spans:
        yield ()
        return
    for index in loop(*spans[0]):
        for rest in sweep(spans[1:]):
            yield index, *rest


def grid(shape: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    """Nested loops over every coordinate in `shape`."""
    return sweep([(0, size) for size in shape])
