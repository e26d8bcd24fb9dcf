"""A product tile that skips the zeros of its rows.

With very few rows, a product does nothing but stream its weights from memory. After a ReLU half or more of a row is
zero, and the weights that those elements would meet need not be read. For finite weights the result is the same.
"""

from collections.abc import Sequence

from caffelite.jit import Int, Var, Vec, View, Words, lane_count, least, loop
from caffelite.kernels.tile import CACHE_LINE, accumulate

MOST_ROWS = 4
_AHEAD = 24  # steps by which prefetching leads; the hardware cannot guess these addresses


def list_steps(rows: Sequence[View], steps: Words) -> Int:
    """Write down the places in depth at which any row is not zero, and return how many there are."""
    count = Var(Int.of(0))
    for d in loop(rows[0].shape[0]):
        first, *others = (abs(row[d].splat()) for row in rows)
        steps[count.value] = d
        count.value += sum(others, first).differs(0.0).any().select(Int.of(1), Int.of(0))
    return count.value


def multiply_listed(rows: Sequence[View], panel: View, vectors: int, steps: Words, count: Int) -> list[list[Vec]]:
    sums = [[Var(Vec.of(0.0)) for _ in range(vectors)] for _ in rows]
    for number in loop(count):
        coming = panel[steps[least(number + _AHEAD, count - 1)]]
        for start in range(0, vectors * lane_count(), CACHE_LINE):
            coming[start].prefetch()
        d = steps[number]
        accumulate(sums, [row[d] for row in rows], panel[d])
    return [[total.value for total in totals] for totals in sums]
