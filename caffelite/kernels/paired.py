"""A product tile that outruns the FMA units, on cores whose vector adders would otherwise idle.

By Winograd's identity of 1968, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, where the last two terms belong to
a row or to a column alone. So two additions and one FMA do the work of two FMAs. With the first two thirds of the depth
taken in such pairs and the last third plainly, adders and multipliers are equally busy: 1.5 times the usual peak.

Digits cancel unless a and b are of a size, so rows and columns are first scaled by powers of two. They also cancel if
a row's results are far smaller than its elements suggest, and infinities turn into NaN. A tile that finds either is
done again plainly.

Balancing leaves *notes* on each row or column: its term -sum(a0 a1), the factor that undoes its scaling, and for a row
the bar that the square of its results must clear. A panel's notes follow it as two more rows.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from caffelite.jit import Bits, Bool, Index, Lanes, Var, Vec, View, fma, lane_count, loop, totals, vectors, when
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.lookahead import Lookahead
from caffelite.kernels.tile import Sums, Tile, accumulate, store_vectors, vectors_of

COLUMN_NOTES, ROW_NOTES = 2, 3
_TERM, _FACTOR, _BAR = range(ROW_NOTES)
_ONE = 0x3F800000
_EXPONENT = 0x7F800000
_ABREAST = 4  # vectors of columns that are balanced together


def balancing_cycles(tile: Tile, depth: int) -> float:
    return tile.rows * (3.5 * depth / tile.lanes + 3) + 50


def balance_rows(sources: Sequence[View], rows: View, notes: View) -> None:
    """Copy each source into `rows`, which may be where it is, scaled to a root mean square from 1 to 2."""
    depth = rows.shape[1]
    assert isinstance(depth, int)
    squares, products = ([Var(Vec.of(0.0)) for _ in sources] for _ in range(2))
    neighbours = [lane ^ 1 for lane in range(lane_count())]
    end_of_pairs = 2 * (depth // 3)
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
    factor, scale = _scaling(mean_square, (mean_square.bits() + _ONE) >> 1)
    notes[_FACTOR].store(Lanes(0), scale)
    for lanes in vectors(0, depth):
        for r, source in enumerate(sources):
            rows[r].store(Lanes(lanes.start), source.load(lanes) * notes[_FACTOR, r].splat())
    term = totals([product.value for product in products]) * scale * scale * -0.5
    for number, note in enumerate([term, factor, _bar(mean_square, depth)]):
        notes[number].store(Lanes(0), note)


def balance_columns(matrix: View, notes: int) -> None:
    """Scale each column in place to a mean magnitude from 1 to 2, and put that many notes below it.

    There must be room for whole vectors.
    """
    depth, columns = matrix.shape
    assert isinstance(columns, int)
    count = ceil_div(columns, lane_count())
    abreast = next(n for n in range(_ABREAST, 0, -1) if count % n == 0)
    for start in loop(0, columns, abreast * lane_count()):
        part = matrix.shifted(0, start)
        magnitudes, terms = ([Var(Vec.of(0.0)) for _ in range(abreast)] for _ in range(2))
        for d in loop(depth):
            for magnitude, x in zip(magnitudes, vectors_of(part[d], abreast), strict=True):
                magnitude.value += abs(x)
        means = [magnitude.value / Bits.of(depth).to_float() for magnitude in magnitudes]
        factors, scales = zip(*(_scaling(mean, mean.bits()) for mean in means), strict=True)
        for pair in loop(depth // 3):
            for term, b0, b1 in zip(terms, *(_scale(part[pair * 2 + half], scales) for half in range(2)), strict=True):
                term.value = fma(-b0, b1, term.value)
        for d in loop(depth // 3 * 2, depth):
            _scale(part[d], scales)
        written = [term.value for term in terms], factors, [_bar(mean, depth) for mean in means]
        for number in range(notes):
            store_vectors(part[depth + number], written[number])


def _scale(row: View, scales: Sequence[Vec]) -> list[Vec]:
    scaled = list(map(operator.mul, vectors_of(row, len(scales)), scales))
    store_vectors(row, scaled)
    return scaled


def _scaling(size: Vec, exponent: Bits) -> tuple[Vec, Vec]:
    """The power of two with that exponent, and its inverse. Where the size is 0 or not finite, nothing is scaled."""
    power = ((size > 0.0) & (size < float("inf"))).select((exponent & _EXPONENT).reinterpret(), 1.0)
    return size.equals(0.0).select(0.0, power), (Bits.of(2 * _ONE) - power.bits()).reinterpret()


def _bar(size: Vec, depth: Index) -> Vec:
    """A row of zeros always clears it, and one that is not finite never does."""
    return size.equals(0.0).select(-1.0, fma(size, 0.0, Bits.of(depth).to_float() * (1 / 16)))


def multiply_paired(
    rows: View, notes: View, panel: View, tile: Tile, lookaheads: Sequence[Lookahead] = ()
) -> list[list[Vec]]:
    """As `tile.multiply`, for balanced rows and a balanced panel."""
    depth, heights = rows.shape[1], range(tile.rows)
    assert isinstance(depth, int)
    count, column_terms = depth // 3, vectors_of(panel[depth + _TERM], tile.vectors)
    sums = [[Var(term + notes[_TERM, r].splat()) for term in column_terms] for r in heights]

    def plain_step(d: Index) -> None:
        accumulate(sums, [rows[r, d] for r in heights], panel[d])

    for pair in loop(count):
        b0, b1 = (vectors_of(panel.shifted(pair * 2)[half], tile.vectors) for half in range(2))
        for r, row in enumerate(sums):
            a0, a1 = (rows[r].shifted(pair * 2)[half].splat() for half in range(2))
            for total, first, second in zip(row, b0, b1, strict=True):
                total.value = fma(a0 + second, a1 + first, total.value)
        plain_step(pair + 2 * count)
        for advance in lookaheads:
            advance(3)
    for left_over in range(3 * count, depth):
        plain_step(left_over)

    with when(~_trustworthy(sums, notes)):
        for total in (total for row in sums for total in row):
            total.value = Vec.of(0.0)
        for d in loop(depth):
            plain_step(d)

    factors = vectors_of(panel[depth + _FACTOR], tile.vectors)
    return [
        [total.value * factor * notes[_FACTOR, r].splat() for total, factor in zip(row, factors, strict=True)]
        for r, row in enumerate(sums)
    ]


def _trustworthy(sums: Sums, notes: View) -> Bool:
    """Whether every row has a result of at least a tenth of the size that unrelated rows and columns would give."""
    verdicts = []
    for r, row in enumerate(sums):
        square = row[0].value * row[0].value
        for total in row[1:]:
            square = fma(total.value, total.value, square)
        verdicts.append((square > notes[_BAR, r].splat()).any())
    return reduce(operator.and_, verdicts)
