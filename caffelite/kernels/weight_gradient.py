"""The gradient of a convolution's weights at stride 1, summed over all patches in Winograd's domain.

A task takes a chunk of the patches, a block at a time. It transforms a block's inputs and gradients, and for each point
adds their product over the block to its own sums. With a 1x1 kernel a patch is a pixel and the transforms are copies.

In the end it transforms the sums back to taps. A large input that meets no gradient, a large gradient over a black
window and a NaN all show there as digits that cancel. The task then computes those taps again as direct sums.
It judges them in *cells* of a few input channels and one panel, so that the result does not depend on what a task has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from caffelite.ir.records import record
from caffelite.ir.sizes import below, ceil_div, hint, is_symbolic, larger, smaller
from caffelite.jit import (
    Bool,
    Bundle,
    Index,
    Int,
    Lanes,
    Launch,
    Mask,
    Span,
    Task,
    Var,
    Vec,
    View,
    grid,
    lane_count,
    least,
    loop,
    runtime,
    sweep,
    unravel,
    vectors,
    when,
)
from caffelite.kernels.image import Image
from caffelite.kernels.lookahead import Lookahead, covering, prefetch
from caffelite.kernels.machine import Machine
from caffelite.kernels.magnitudes import Peak, bar_below, largest
from caffelite.kernels.patches import (
    LEAD,
    Filterings,
    Transform,
    corner_of,
    patch_strides,
    transform_cycles,
    transform_patch,
)
from caffelite.kernels.region import Region
from caffelite.kernels.tile import (
    Tile,
    accumulate,
    best_tile,
    fitted,
    multiply,
    store_vectors,
    tallest_tile,
    vectors_of,
)
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.winograd import Problem

_BLOCKS = 32, 128
"""The least patches that are worth a visit to the sums, and the most for which a panel stays in the first cache."""
_USUAL_TASKS = 16
"""Patches are cut into more chunks than make so many tasks only if the chunks' sums cost next to nothing."""
_POWERS = 1, 2, 4, 8, 16, 32, 64
_UNROLL = 4  # steps in depth, which share the work of finding what to prefetch
_CELL = 16  # input channels, at least
_SLICE = 256  # input channels: a square of sums takes the fewest copies for its room in the cache
_CANCELLATION = 1 / 64
"""Taps that are this much smaller than the terms that they are summed from have lost too many digits."""


class Division(NamedTuple):
    """The chunks and the block decide the order of the sums, so they do not depend on the number of threads."""

    tile: Tile
    chunks: int
    slices: int
    """Equal ones, of the input channels."""
    parts: int
    """Of the output channels."""
    block: int

    @staticmethod
    def of(problem: Problem, machine: Machine) -> Division:
        """The one that suits the caches."""
        points, patches = problem.points, prod(problem.patches)
        slices = _slices(problem, _SLICE) if points == 1 else 1
        channels = problem.channels // slices
        tile = fitted(best_tile(_BLOCKS[0], problem.columns, machine), channels, _BLOCKS[0], machine)
        panels = ceil_div(problem.columns, tile.width)
        sums = points * channels * panels * tile.width
        room = _SLICE**2 if points == 1 else machine.caches.room // 2
        parts = _power_of_two(min(panels, max(problem.columns // 128, 2), sums // room, _USUAL_TASKS))
        affordable = patches * points * (channels + problem.columns) // (4 * sums)  # chunks' sums, beside the operands
        usual = smaller(larger(affordable, 2 // (parts * slices)), _USUAL_TASKS // (parts * slices))
        wanted = larger(usual, affordable // (16 * parts * slices))
        chunks = _power_of_two(smaller(wanted, patches // _BLOCKS[0]))
        fitting = machine.caches.room // 2 // (points * (channels + ceil_div(panels, parts) * tile.width))
        share = ceil_div(patches, chunks)
        block = ceil_div(share, ceil_div(share, min(max(fitting, _BLOCKS[0]), _BLOCKS[1])))
        return Division(tile, chunks, slices, parts, block)

    def for_threads(self, problem: Problem, machine: Machine) -> Division:
        """With more slices and parts, if they end sooner on this machine's threads. Each repeats some transforms."""
        at_hand = problem._replace(shape=tuple(map(hint, problem.shape)))
        chunks, block, panels = hint(self.chunks), hint(self.block), ceil_div(problem.columns, self.tile.width)

        def duration(division: Division) -> float:
            _, _, slices, parts, _ = division
            rounds = ceil_div(chunks * problem.groups * slices * parts, machine.threads)
            cycles = division._replace(chunks=chunks, block=block).cycles(at_hand, machine)
            return rounds * cycles / slices * ceil_div(panels, parts)

        all_slices = [n for n in _POWERS if n >= self.slices and _slices(problem, _CELL) % n == 0]
        tallest = tallest_tile(self.tile.vectors, machine)
        tiles = {n: fitted(tallest, problem.channels // n, _BLOCKS[0], machine) for n in all_slices}
        all_parts = sorted({min(self.parts * n, panels) for n in _POWERS})
        finer = (self._replace(tile=tiles[n], slices=n, parts=parts) for n in all_slices for parts in all_parts)
        return (
            min(finer, key=duration) if chunks * problem.groups * self.slices * self.parts % machine.threads else self
        )

    def cycles(self, problem: Problem, machine: Machine) -> float:
        """Of all tasks together."""
        tile, patches, channels = self.tile, prod(problem.patches), problem.channels // self.slices
        panels = ceil_div(problem.columns, tile.width)
        visit = tile.cycles(self.block, machine) + 2 * tile.rows * tile.vectors
        products = patches / self.block * ceil_div(channels, tile.rows) * panels * visit
        vectors = self.parts * ceil_div(channels, tile.lanes) + panels * tile.vectors
        transforms = transform_cycles((problem.down, problem.across), machine.costs) * patches * vectors
        adding = channels * panels * tile.width * (0.2 * self.chunks + 0.3)
        return problem.groups * self.slices * problem.points * (products + transforms + adding)


def _slices(problem: Problem, least_channels: int) -> int:
    """Into how many equal slices the input channels can be halved."""
    return gcd(problem.channels, _power_of_two(problem.channels // least_channels))


def _power_of_two(limit: int) -> int:
    """The greatest of `_POWERS` that is within the limit, or else 1."""
    return 1 + sum(power // 2 * below(power - 1, limit) for power in _POWERS[1:])


@record
class _Schedule(Bundle):
    filterings: Filterings
    pads: tuple[int, int]
    channels: int
    """In a slice."""
    cell: int
    """Input channels in a cell."""
    room: int
    """For the output channels of a part."""
    tile: Tile
    pace: int
    """Pixels of the next block to prefetch under each tile's arithmetic."""
    patches: tuple[int, ...]
    tasks: tuple[int, ...]
    block: int
    columns: int


class _Side(NamedTuple):
    """One of the two operands, as a task sees it."""

    image: Image
    pads: tuple[int, int]
    size: tuple[int, int]
    transform: Transform
    channels: tuple[Index, Index]
    """The first, and how many."""
    points: View
    """The block in scratch memory, as (patch, point, channel)."""


def weight_gradient(
    problem: Problem, x: Region, dy: Region, zeros: Region, pads: tuple[int, int], sums: Region, machine: Machine
) -> Launch:
    """x and dy are (image, y, x, channel), and `sums` is (chunk, group, input channel, panel, point, width).

    The taps are left in place of the first points.
    """
    tile, chunks, slices, parts, block = Division.of(problem, machine).for_threads(problem, machine)
    filterings, cell = (problem.down, problem.across), problem.channels // _slices(problem, _CELL)
    channels, panels = problem.channels // slices, ceil_div(sums.shape[3], parts)
    tiles = problem.points * panels * ceil_div(channels, tile.rows)
    usual_block = _BLOCKS[1] // 2 if is_symbolic(block) else hint(block)
    pace = ceil_div(usual_block * problem.down.outputs * problem.across.outputs, tiles)
    patches, tasks = (tuple(map(runtime, ns)) for ns in (problem.patches, (chunks, problem.groups, slices, parts)))
    numbers = patches, tasks, runtime(block), runtime(problem.columns)
    schedule = _Schedule(filterings, pads, channels, cell, panels * tile.width, tile, pace, *numbers)
    images = (Image(region.view(), zeros.view()) for region in (x, dy))
    scratch = block * sum(patch_strides(problem.points, n)[0] for n in (channels, schedule.room))
    return Launch(_weight_gradient, prod(tasks), (schedule, *images, sums.view()), scratch)


def _weight_gradient(task: Task, s: _Schedule, x: Image, dy: Image, sums: View) -> None:
    (down, across), tile, (chunks, _, slices, parts) = s.filterings, s.tile, s.tasks
    points, (chunk, group, piece, part) = down.size * across.size, unravel(task.number, s.tasks)
    begin, end = (prod(s.patches) * n // chunks for n in (chunk, chunk + 1))
    first_panel, end_panel = (sums.shape[3] * n // parts for n in (part, part + 1))
    panels, column = end_panel - first_panel, first_panel * tile.width
    channels = (group * slices + piece) * s.channels, s.channels
    columns = group * s.columns + column, least(end_panel * tile.width, s.columns) - column
    sums = sums[chunk, group].shifted(piece * s.channels, first_panel)

    for first in loop(begin, end, s.block):
        count = least(s.block, end - first)
        inputs = View(task.scratch, (count, points, s.channels), patch_strides(points, s.channels))
        gradients = View(inputs[s.block].pointer, (count, points, s.room), patch_strides(points, s.room))
        sides = [
            _Side(x, s.pads, (down.size, across.size), Filtering.transform_inputs, channels, inputs),
            _Side(dy, (0, 0), (down.outputs, across.outputs), Filtering.transform_gradients, columns, gradients),
        ]
        _transform(s, sides, first)
        ahead = _next_block(s, sides, first + count, points * panels * ceil_div(s.channels, tile.rows))
        for point in loop(points):
            left, right = (side.points.shifted(0, point).transposed(0, 2) for side in sides)
            for panel in loop(panels):
                matrix = replace(right.shifted(0, panel * tile.width), shape=(count, tile.width))
                mine = sums.shifted(0, panel, point).transposed(0, 3)
                _add_products(tile, left, matrix, mine, Int.of(first) > begin, ahead)

    if points > 1:
        for channel in loop(0, s.channels, s.cell):
            for panel in loop(panels):
                cell = sums.shifted(channel, panel).transposed(0, 2, 3)
                its_columns = columns[0] + panel * tile.width, least(tile.width, columns[1] - panel * tile.width)
                with when(_transform_back(s, cell, its_columns[1], View(task.scratch, (2, s.room), (s.room, 1)))):
                    _sum_directly(s, x, dy, (begin, end), channels[0] + channel, its_columns, cell)


def _transform_back(s: _Schedule, sums: View, columns: Index, scratch: View) -> Bool:
    """Replace a cell's points by taps, and tell whether a column, or a tap in all columns, was swamped by rounding."""
    down, across = s.filterings
    gains = np.outer(*(abs(filtering.filter_matrix()).max(1) for filtering in s.filterings))
    column_terms, column_taps = scratch[0], scratch[1]
    for lanes in vectors(0, s.tile.width, whole=True):
        column_terms.store(lanes, Vec.of(0.0))
        column_taps.store(lanes, Vec.of(0.0))

    tap_peaks = [Peak() for _ in range(down.taps * across.taps)]
    for channel in loop(s.cell):
        for start in loop(0, columns, lane_count()):
            here, lanes = sums[channel].shifted(0, start), Lanes(0, columns - start)
            points = [[here[y * across.size + x].load(lanes) for y in range(down.size)] for x in range(across.size)]
            halfway = zip(*map(down.transform_sums, points), strict=True)
            taps = [tap for row in halfway for tap in across.transform_sums(row)]
            for number, (tap, peak) in enumerate(zip(taps, tap_peaks, strict=True)):
                here[number].store(Lanes(0), tap)
                peak.include(tap)
            terms = [points[x][y] * float(gain) for (y, x), gain in np.ndenumerate(gains)]
            for peaks, values in (column_terms, terms), (column_taps, taps):
                peaks.store(Lanes(start), largest(peaks.load(Lanes(start)), *values))

    overall, swamped = Peak(), Var(Bool("false"))
    for start in loop(0, columns, lane_count()):
        bar = bar_below(column_terms.load(Lanes(start)), _CANCELLATION)
        swamped.value |= (~(column_taps.load(Lanes(start)) >= bar)).any()
        overall.include(column_terms.load(Lanes(start)))
    return reduce(operator.or_, (~peak.reaches(overall.bar(_CANCELLATION)) for peak in tap_peaks), swamped.value)


def _sum_directly(
    s: _Schedule, x: Image, dy: Image, patches: Span, channel: Index, columns: tuple[Index, Index], sums: View
) -> None:
    """A cell's taps by their definition, over the outputs of these patches. x's channels begin at number `channel`."""
    (down, across), tile, (_, height, width, _) = s.filterings, s.tile, dy.pixels.shape
    for first in loop(*patches, s.block):
        keep = Mask.of(Int.of(first) > patches[0])
        for i, j in grid((down.taps, across.taps)):
            starts = range(0, tile.width, lane_count())
            for top in loop(0, s.cell, tile.rows):
                rows = [least(top + r, s.cell - 1) for r in range(tile.rows)]
                totals = [[Var(Vec.of(0.0)) for _ in starts] for _ in rows]
                for patch in loop(first, least(first + s.block, patches[1])):
                    n, y0, x0 = corner_of(s.filterings, patch, s.patches, (0, 0))
                    spans = (y0, least(y0 + down.outputs, height)), (x0, least(x0 + across.outputs, width))
                    for row, column in sweep(spans):
                        pixel = x.pixel(n, row + i - s.pads[0], column + j - s.pads[1]).shifted(channel)
                        gradient = dy.pixels[n, row, column].shifted(columns[0])
                        factors = [gradient.load(Lanes(start, columns[1] - start)) for start in starts]
                        accumulate(totals, [pixel[r] for r in rows], factors)
                for r, its in enumerate(totals):
                    with when(Int.of(top + r) < s.cell):
                        _add_to(sums[top + r, i * across.taps + j], [total.value for total in its], keep)


def _transform(s: _Schedule, sides: Sequence[_Side], first: Index) -> None:
    """Fill the block with the patches from number `first` on."""
    for patch in loop(sides[0].points.shape[0]):
        for image, pads, size, transform, channels, points in sides:
            corner, coming = (corner_of(s.filterings, first + patch + n, s.patches, pads) for n in (0, LEAD))
            transform_patch(s.filterings, transform, size, image, corner, channels, points[patch], coming)


def _next_block(s: _Schedule, sides: Sequence[_Side], first: Index, tiles: Index) -> Callable[[], list[Lookahead]]:
    """Gives each of so many tiles its share of the next block's pixels, taken as they lie in memory."""
    (height, width), (n, top, left) = (
        (f.outputs for f in s.filterings),
        corner_of(s.filterings, first, s.patches, (0, 0)),
    )
    starts = [side.image.pixels[n, top + (height - 1)].shifted(left * height, side.channels[0]) for side in sides]
    progress, steps = Var(Int.of(0)), _BLOCKS[0] if height * width > 1 else _BLOCKS[1] * 3 // 4

    def share() -> list[Lookahead]:
        pixel = progress.value // tiles
        progress.value += s.block * height * width
        return [
            covering([x.shifted(pixel)], s.pace, n, steps) for x, n in zip(starts, (s.channels, s.room), strict=True)
        ]

    return share


def _add_products(
    tile: Tile, left: View, panel: View, sums: View, started: Bool, ahead: Callable[[], list[Lookahead]]
) -> None:
    """sums += left.T @ panel, where the sums count as zero until they have been `started`."""
    (depth, channels), keep = left.shape, Mask.of(started)
    assert isinstance(channels, int)
    whole, unrolled = channels - channels % tile.rows, depth - depth % _UNROLL
    for start, stop, height in (0, whole, tile.rows), (whole, channels, channels - whole or 1):
        for top in loop(start, stop, height):
            mine = [sums.shifted(top)[r] for r in range(height)]
            for row in mine:
                prefetch(row, tile.width, nearest=True)
            rows = left.shifted(0, top).transposed(1, 0)
            head = [replace(rows[r], shape=(unrolled,)) for r in range(height)]
            tail = [replace(rows[r].shifted(unrolled), shape=(depth - unrolled,)) for r in range(height)]
            products = multiply(head, panel, tile.vectors, _UNROLL, ahead())
            products = multiply(tail, panel.shifted(unrolled), tile.vectors, 1, partial=products)
            for row, values in zip(mine, products, strict=True):
                _add_to(row, values, keep)


def _add_to(row: View, values: Sequence[Vec], keep: Mask) -> None:
    """Add the values to what the row holds if `keep`, and else to zeros."""
    kept = (keep.select(total, 0.0) for total in vectors_of(row, len(values)))
    store_vectors(row, list(map(operator.add, kept, values)))
