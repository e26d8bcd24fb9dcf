"""A product tile that outruns the FMA units, on cores whose vector adders would otherwise idle.

By Winograd's identity of 1968, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, where the last two terms belong to
a row or to a column alone. So two additions and one FMA do the work of two FMAs. With the first two thirds of the depth
taken in such pairs and the last third plainly, adders and multipliers are equally busy: 1.5 times the usual peak.

Digits cancel unless a and b are of a size, so rows and columns are first scaled by powers of two. They also cancel if
a row's results are far smaller than its elements suggest, and infinities turn into NaN. A tile that finds either is
done again plainly.

A panel has two more rows than its depth: each column's -sum(b0 b1), and the factor that undoes its scaling.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from caffelite.jit import Bits, Bool, Index, Lanes, Var, Vec, View, fma, lane_count, loop, totals, vectors, when
from caffelite.kernels.tile import Lookahead, Sums, Tile, accumulate, vectors_of

NOTES = 3
"""Vectors that `balance` writes for a tile, with a lane for each row."""
_FACTOR, _TERM, _CREDIT = range(NOTES)
_ONE = 0x3F800000
_EXPONENT = 0x7F800000


def pairs(depth: int) -> int:
    return depth // 3


def balancing_cycles(tile: Tile, depth: int) -> float:
    return tile.rows * (3.5 * depth / tile.lanes + 3) + 50


def balance(sources: Sequence[View], rows: View, notes: View) -> None:
    """Copy each source into `rows`, which may be where it is, scaled to a root mean square from 1 to 2."""
    depth = rows.shape[1]
    assert isinstance(depth, int)
    squares, products = ([Var(Vec.of(0.0)) for _ in sources] for _ in range(2))
    neighbours = [lane ^ 1 for lane in range(lane_count())]
    end_of_pairs = 2 * pairs(depth)
    whole = end_of_pairs - end_of_pairs % lane_count()
    for start, stop in (0, whole), (whole, min(whole + lane_count(), depth)), (min(whole + lane_count(), depth), depth):
        for lanes in vectors(start, stop):
            for source, square, product in zip(sources, squares, products, strict=True):
                x = lanes.mask.select(source.load(lanes), 0.0)
                square.value = fma(x, x, square.value)
                if start < end_of_pairs:
                    x = Lanes(0, end_of_pairs - start).mask.select(x, 0.0) if start == whole else x
                    product.value = fma(x, x.shuffle(x, neighbours), product.value)

    mean_square = totals([square.value for square in squares]) * (1 / depth)
    usable = (mean_square > 0.0) & (mean_square < float("inf"))
    factor = usable.select((((mean_square.bits() + _ONE) >> 1) & _EXPONENT).reinterpret(), 1.0)
    scale, zero = (Bits.of(2 * _ONE) - factor.bits()).reinterpret(), mean_square.equals(0.0)
    notes[_FACTOR].store(Lanes(0), scale)
    for lanes in vectors(0, depth):
        for r, source in enumerate(sources):
            rows[r].store(Lanes(lanes.start), source.load(lanes) * notes[_FACTOR, r].splat())
    notes[_FACTOR].store(Lanes(0), zero.select(0.0, factor))
    notes[_TERM].store(Lanes(0), totals([product.value for product in products]) * scale * scale * 0.5)
    notes[_CREDIT].store(Lanes(0), zero.select(float(depth), mean_square * 0.0))  # NaN for a row that is not finite


def multiply_paired(rows: View, notes: View, panel: View, tile: Tile, lookahead: Lookahead) -> list[list[Vec]]:
    """As `tile.multiply`, for rows that have been through `balance`."""
    depth, heights = rows.shape[1], range(tile.rows)
    assert isinstance(depth, int)
    count, column_terms = pairs(depth), vectors_of(panel[depth], tile.vectors)
    sums = [[Var(term - notes[_TERM, r].splat()) for term in column_terms] for r in heights]

    def plain_step(d: Index) -> None:
        accumulate(sums, [rows[r, d] for r in heights], panel[d])

    for pair in loop(count):
        b0, b1 = (vectors_of(panel.shifted(pair * 2)[half], tile.vectors) for half in range(2))
        for r, row in enumerate(sums):
            a0, a1 = (rows[r].shifted(pair * 2)[half].splat() for half in range(2))
            for total, first, second in zip(row, b0, b1, strict=True):
                total.value = fma(a0 + second, a1 + first, total.value)
        plain_step(pair + 2 * count)
        for _ in range(3):
            lookahead.step()
    for left_over in range(3 * count, depth):
        plain_step(left_over)

    with when(~_trustworthy(sums, notes, depth)):
        for total in (total for row in sums for total in row):
            total.value = Vec.of(0.0)
        for d in loop(depth):
            plain_step(d)

    factors = vectors_of(panel[depth + 1], tile.vectors)
    return [
        [total.value * factor * notes[_FACTOR, r].splat() for total, factor in zip(row, factors, strict=True)]
        for r, row in enumerate(sums)
    ]


def _trustworthy(sums: Sums, notes: View, depth: int) -> Bool:
    """Whether every row has a result of at least a tenth of the size that unrelated rows and columns would give."""
    verdicts = []
    for r, row in enumerate(sums):
        square = notes[_CREDIT, r].splat()
        for total in row:
            square = fma(total.value, total.value, square)
        verdicts.append((square > depth / 16).any())
    return reduce(operator.and_, verdicts)
