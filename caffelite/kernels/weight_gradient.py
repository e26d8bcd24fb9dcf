"""The gradient of a convolution's weights at stride 1, summed over all patches in Winograd's domain.

A task takes a chunk of the patches, a block at a time. It transforms a block's inputs and gradients, and for each point
adds their product over the block to its own sums. With a 1x1 kernel a patch is a pixel and the transforms are copies.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from caffelite.jit import (
    Bool,
    Bundle,
    Index,
    Int,
    Launch,
    Mask,
    Runtime,
    Target,
    Task,
    Var,
    View,
    least,
    loop,
    unravel,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS
from caffelite.kernels.lookahead import Lookahead, covering, prefetch
from caffelite.kernels.paired import COLUMN_NOTES, ROW_NOTES, balance_columns, multiply_paired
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
from caffelite.kernels.tile import Tile, choose_tile, multiply, store_vectors, vectors_of
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image
from caffelite.kernels.winograd import Problem

_BLOCKS = 32, 128
"""The least patches that are worth a visit to the sums, and the most for which a panel stays in the first cache."""
_MOST_TASKS = 16
_SLICE = 256  # input channels: a square of sums takes the fewest copies for its room in the cache
_BALANCING_CYCLES = 1.5  # for a vector


class Division(NamedTuple):
    """It depends on the problem alone, not on the number of threads, because it decides the order of the sums."""

    tile: Tile
    chunks: int
    slices: int
    """Equal ones, of the input channels."""
    parts: int
    """Of the output channels."""
    block: int
    cycles: float

    @staticmethod
    def of(problem: Problem, target: Target) -> Division:
        points, patches = problem.points, prod(problem.patches)
        slices = gcd(problem.channels, _power_of_two(problem.channels / _SLICE)) if points == 1 else 1
        channels = problem.channels // slices
        tile = choose_tile(channels, _BLOCKS[0], problem.columns, problem.paired, target)
        panels = ceil_div(problem.columns, tile.width)
        sums = points * channels * panels * tile.width
        room = _SLICE**2 if points == 1 else L2_FLOATS / 2
        parts = _power_of_two(min(panels, max(problem.columns // 128, 2), sums / room, _MOST_TASKS))
        affordable = patches * points * (channels + problem.columns) / (4 * sums)  # chunks' sums, beside the operands
        chunks = _power_of_two(
            min(max(affordable, 2 / (parts * slices)), patches / _BLOCKS[0], _MOST_TASKS / (parts * slices))
        )
        fitting = L2_FLOATS // 2 // (points * (channels + ceil_div(panels, parts) * tile.width))
        share = ceil_div(patches, chunks)
        block = ceil_div(share, ceil_div(share, min(max(fitting, _BLOCKS[0]), _BLOCKS[1])))
        products = patches / block * ceil_div(channels, tile.rows) * panels * (tile.cycles(block) + 2 * prod(tile[:2]))
        vectors = parts * ceil_div(channels, target.lanes) + panels * tile.vectors
        moving = transform_cycles((problem.down, problem.across)) + problem.paired * _BALANCING_CYCLES
        cycles = points * (products + moving * patches * vectors) + sums * (0.2 * chunks + 0.3)
        return Division(tile, chunks, slices, parts, block, problem.groups * slices * cycles)


def _power_of_two(limit: float) -> int:
    return 1 << max(int(limit), 1).bit_length() - 1


@dataclass(frozen=True)
class _Schedule(Bundle):
    filterings: Filterings
    pads: tuple[int, int]
    channels: int
    """In a slice."""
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
    problem: Problem, x: Region, dy: Region, zeros: Region, pads: tuple[int, int], sums: Region, target: Target
) -> Launch:
    """x and dy are (image, y, x, channel), and `sums` is (chunk, group, input channel, panel, point, width)."""
    (tile, chunks, slices, parts, block, _), filterings = Division.of(problem, target), (problem.down, problem.across)
    channels, panels = problem.channels // slices, ceil_div(sums.shape[3], parts)
    tiles = problem.points * panels * ceil_div(channels, tile.rows)
    pace = ceil_div(block * problem.down.outputs * problem.across.outputs, tiles)
    patches, tasks = (tuple(map(Runtime, ns)) for ns in (problem.patches, (chunks, problem.groups, slices, parts)))
    # A paired tile keeps to its registers only if its depth is fixed.
    numbers = patches, tasks, block if tile.paired else Runtime(block), Runtime(problem.columns)
    schedule = _Schedule(filterings, pads, channels, panels * tile.width, tile, pace, *numbers)
    images = (Image(region.view(), zeros.view()) for region in (x, dy))
    scratch = (block + ROW_NOTES) * sum(patch_strides(problem.points, n)[0] for n in (channels, schedule.room))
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
        depth = s.block if tile.paired else count
        inputs = View(task.scratch, (depth, points, s.channels), patch_strides(points, s.channels))
        gradients = View(inputs[s.block + ROW_NOTES].pointer, (depth, points, s.room), patch_strides(points, s.room))
        sides = [
            _Side(x, s.pads, (down.size, across.size), Filtering.transform_inputs, channels, inputs),
            _Side(dy, (0, 0), (down.outputs, across.outputs), Filtering.transform_gradients, columns, gradients),
        ]
        _transform(s, sides, first, count)
        ahead = _next_block(s, sides, first + count, points * panels * ceil_div(s.channels, tile.rows))
        for point in loop(points):
            left, right = (side.points.shifted(0, point).transposed(0, 2) for side in sides)
            if tile.paired:
                balance_columns(left, ROW_NOTES)
            for panel in loop(panels):
                matrix = replace(right.shifted(0, panel * tile.width), shape=(depth, tile.width))
                if tile.paired:
                    balance_columns(matrix, COLUMN_NOTES)
                mine = sums.shifted(0, panel, point).transposed(0, 3)
                _add_products(tile, left, matrix, mine, Int.of(first) > begin, ahead)


def _transform(s: _Schedule, sides: Sequence[_Side], first: Index, count: Index) -> None:
    """Fill the block with `count` patches, and if it has room for more, with the zeros from beyond an edge."""
    for patch in loop(sides[0].points.shape[0]):
        for image, pads, size, transform, channels, points in sides:
            corner, coming = (corner_of(s.filterings, first + patch + n, s.patches, pads) for n in (0, LEAD))
            if s.tile.paired:
                corner[1] = (Int.of(patch) < count).select(Int.of(corner[1]), Int.of(-size[0]))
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
    whole = channels - channels % tile.rows
    for start, stop, height in (0, whole, tile.rows), (whole, channels, channels - whole or 1):
        for top in loop(start, stop, height):
            mine = [sums.shifted(top)[r] for r in range(height)]
            for row in mine:
                prefetch(row, tile.width, nearest=True)
            rows, notes = left.shifted(0, top).transposed(1, 0), left.shifted(depth, top)
            if tile.paired:
                products = multiply_paired(rows, notes, panel, tile._replace(rows=height), ahead())
            else:
                products = multiply([rows[r] for r in range(height)], panel, tile.vectors, 1, ahead())
            for row, values in zip(mine, products, strict=True):
                kept = (keep.select(total, 0.0) for total in vectors_of(row, tile.vectors))
                store_vectors(row, list(map(operator.add, kept, values)))
