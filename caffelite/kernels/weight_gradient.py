"""The gradient of a convolution's weights at stride 1, summed over all patches in Winograd's domain.

A task takes a chunk of the patches, a block at a time. It transforms a block's inputs and gradients, and for each point
adds their product over the block to its own sums. With a 1x1 kernel a patch is a pixel and the transforms are copies.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffelite.jit import (
    Bool,
    Bundle,
    Int,
    Lanes,
    Launch,
    Mask,
    Runtime,
    Target,
    Task,
    View,
    lane_count,
    least,
    loop,
    unravel,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS
from caffelite.kernels.patches import LEAD, Filterings, corner_of, patch_strides, transform_cycles, transform_patch
from caffelite.kernels.region import Region
from caffelite.kernels.tile import CACHE_LINE, Tile, choose_tile, multiply
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image
from caffelite.kernels.winograd import Problem

_BLOCKS = 32, 128
"""The least patches that are worth a visit to the sums, and the most for which a panel stays in the first cache."""
_MOST_TASKS = 16


class Division(NamedTuple):
    """It depends on the problem alone, not on the number of threads, because it decides the order of the sums."""

    tile: Tile
    chunks: int
    parts: int
    """Of the output channels."""
    block: int
    cycles: float

    @staticmethod
    def of(problem: Problem, target: Target) -> Division:
        points, channels, patches = problem.points, problem.channels, prod(problem.patches)
        tile = choose_tile(channels, _BLOCKS[0], problem.columns, False, target)
        panels = ceil_div(problem.columns, tile.width)
        sums = points * channels * panels * tile.width
        parts = _power_of_two(min(panels, max(problem.columns // 128, 2), 2 * sums / L2_FLOATS, _MOST_TASKS))
        affordable = patches * points * (channels + problem.columns) / (4 * sums)  # chunks' sums, beside the operands
        chunks = _power_of_two(min(max(affordable, 2 / parts), patches / _BLOCKS[0], _MOST_TASKS / parts))
        fitting = L2_FLOATS // 2 // (points * (channels + ceil_div(panels, parts) * tile.width))
        share = ceil_div(patches, chunks)
        block = ceil_div(share, ceil_div(share, min(max(fitting, _BLOCKS[0]), _BLOCKS[1])))
        products = patches / block * ceil_div(channels, tile.rows) * panels * (tile.cycles(block) + 2 * prod(tile[:2]))
        vectors = parts * ceil_div(channels, target.lanes) + panels * tile.vectors
        cycles = points * (products + transform_cycles((problem.down, problem.across)) * patches * vectors) + sums * (
            0.2 * chunks + 0.3
        )
        return Division(tile, chunks, parts, block, problem.groups * cycles)


def _power_of_two(limit: float) -> int:
    return 1 << max(int(limit), 1).bit_length() - 1


@dataclass(frozen=True)
class _Schedule(Bundle):
    filterings: Filterings
    pads: tuple[int, int]
    channels: int
    room: int
    """For the output channels of a part."""
    tile: Tile
    patches: tuple[int, ...]
    tasks: tuple[int, int, int]
    block: int
    columns: int


def weight_gradient(
    problem: Problem, x: Region, dy: Region, zeros: Region, pads: tuple[int, int], sums: Region, target: Target
) -> Launch:
    """x and dy are (image, y, x, channel), and `sums` is (chunk, group, input channel, panel, point, width)."""
    tile, chunks, parts, block, _ = Division.of(problem, target)
    room = ceil_div(sums.shape[3], parts) * tile.width
    tasks, patches = (Runtime(chunks), Runtime(problem.groups), Runtime(parts)), tuple(map(Runtime, problem.patches))
    numbers = Runtime(block), Runtime(problem.columns)
    schedule = _Schedule((problem.down, problem.across), pads, problem.channels, room, tile, patches, tasks, *numbers)
    images = (Image(region.view(), zeros.view()) for region in (x, dy))
    scratch = block * sum(patch_strides(problem.points, n)[0] for n in (problem.channels, room))
    return Launch(_weight_gradient, prod(tasks), (schedule, *images, sums.view()), scratch)


def _weight_gradient(task: Task, s: _Schedule, x: Image, dy: Image, sums: View) -> None:
    (down, across), tile, (chunks, _, parts) = s.filterings, s.tile, s.tasks
    points, (chunk, group, part) = down.size * across.size, unravel(task.number, s.tasks)
    begin, end = (prod(s.patches) * n // chunks for n in (chunk, chunk + 1))
    first_panel, end_panel = (sums.shape[3] * n // parts for n in (part, part + 1))
    column = first_panel * tile.width
    columns = group * s.columns + column, least(end_panel * tile.width, s.columns) - column

    for first in loop(begin, end, s.block):
        count = least(s.block, end - first)
        inputs = View(task.scratch, (count, points, s.channels), patch_strides(points, s.channels))
        gradients = View(inputs[s.block].pointer, (count, points, s.room), patch_strides(points, s.room))
        sides = [
            (Filtering.transform_inputs, (down.size, across.size), x, s.pads, (group * s.channels, s.channels), inputs),
            (Filtering.transform_gradients, (down.outputs, across.outputs), dy, (0, 0), columns, gradients),
        ]
        for patch in loop(count):
            for transform, size, image, pads, channels, transformed in sides:
                corner, coming = (corner_of(s.filterings, first + patch + n, s.patches, pads) for n in (0, LEAD))
                transform_patch(s.filterings, transform, size, image, corner, channels, transformed[patch], coming)
        for point in loop(points):
            for panel in loop(first_panel, end_panel):
                right = gradients.shifted(0, point, (panel - first_panel) * tile.width).transposed(0, 2)
                mine = sums[chunk, group].shifted(0, panel, point).transposed(0, 3)
                _add_products(tile, inputs.shifted(0, point).transposed(2, 0), right, mine, Int.of(first) > begin)


def _add_products(tile: Tile, rows: View, panel: View, sums: View, started: Bool) -> None:
    """sums[row] += rows[row] @ panel, where the sums count as zero until they have been `started`."""
    channels, keep = rows.shape[0], Mask.first(started.select(Int.of(lane_count()), Int.of(0)))
    assert isinstance(channels, int)
    whole = channels - channels % tile.rows
    for start, stop, height in (0, whole, tile.rows), (whole, channels, channels - whole or 1):
        for top in loop(start, stop, height):
            mine = [sums.shifted(top)[r] for r in range(height)]
            for row in mine:
                for column in range(0, tile.width, CACHE_LINE):
                    row[column].prefetch()
            products = multiply([rows.shifted(top)[r] for r in range(height)], panel, tile.vectors, 1, None)
            for row, values in zip(mine, products, strict=True):
                for v, value in enumerate(values):
                    lanes = Lanes(v * lane_count())
                    row.store(lanes, keep.select(row.load(lanes), 0.0) + value)
