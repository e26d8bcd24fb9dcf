"""Prefetching under a product's arithmetic, a few lines in each step: a burst of them would stall it."""

from collections.abc import Callable

from caffelite.ir.sizes import ceil_div
from caffelite.jit import Index, Int, Var, Vec, View, least, loop, when

CACHE_LINE = 16
"""In floats."""

Lookahead = Callable[[int], None]
"""It is told each time that the product has gone so many steps deeper."""


def prefetch(row: View, length: Index, *, nearest: bool = False) -> None:
    """A few lines at once."""
    for start in range(0, length, CACHE_LINE) if isinstance(length, int) else loop(0, length, CACHE_LINE):
        row[start].prefetch(nearest=nearest)


def streaming(start: View, floats: Index, lines: int, every: int = 1) -> Lookahead:
    """Goes through memory by that many `floats`, with that many prefetches, in `every` so many steps."""
    cursor, pace = Var(start.pointer), floats // max(lines, 1)

    def advance(steps: int) -> None:
        for _ in range(steps // every * lines):
            View(cursor.value, (), ()).prefetch()
            cursor.value = cursor.value.advanced(pace, Vec.element())

    return advance


def covering(blocks: list[View], rows: int, width: int, depth: int) -> Lookahead:
    """Goes through the first `rows` and `width` of each block within `depth` steps."""
    across, done = ceil_div(width, CACHE_LINE), Var(Int.of(0))

    def advance(steps: int) -> None:
        # The branch also keeps these addresses apart from the FMAs, beside which they make LLVM spill vectors.
        with when(done.value < rows * across):
            for _ in range(ceil_div(rows * across * steps, depth + 4)):
                line = least(done.value, rows * across - 1)
                for block in blocks:
                    block[line // across, line % across * CACHE_LINE].prefetch()
                done.value += 1

    return advance
