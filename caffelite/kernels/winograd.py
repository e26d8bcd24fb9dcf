"""Convolution at stride 1 by Winograd's algorithm.

The output is cut into patches. A task takes a block of patches all the way, so that nothing leaves the cache in
between: it transforms their inputs, and then for each panel of output channels does one matrix product for each point
of the transform, transforms the products back and applies the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Lanes,
    Launch,
    Runtime,
    Target,
    Task,
    Vec,
    View,
    lane_count,
    least,
    loop,
    team,
    unravel,
    vectors,
    when,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.formula import Fusion
from caffelite.kernels.region import Region
from caffelite.kernels.tile import CACHE_LINE, Lookahead, Tile, choose_tile, multiply, panel_width, unrolling
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image

L2_FLOATS = 200 * 1024
"""What a task may count on keeping in its core's cache."""
FLOATS_PER_CYCLE_FROM_L3 = 4.0
FLOATS_PER_CYCLE_FROM_MEMORY = 1.3


class Problem(NamedTuple):
    down: Filtering
    across: Filtering
    shape: tuple[int, ...]
    """Images, height and width of the output."""
    groups: int
    channels: int
    columns: int
    """Input and output channels in a group."""

    @property
    def points(self) -> int:
        return self.down.size * self.across.size

    @property
    def patches(self) -> tuple[int, int, int]:
        images, height, width = self.shape
        return images, ceil_div(height, self.down.outputs), ceil_div(width, self.across.outputs)


class Cut(NamedTuple):
    """A division into tasks: blocks of patches, times groups, times parts of the panels."""

    cycles: float
    tile: Tile
    blocks: int
    parts: int


@lru_cache(maxsize=4096)
def best_cut(problem: Problem, threads: int, target: Target) -> Cut:
    """Large blocks use each fetched weight more often; small ones stay in the cache and spread over more threads."""
    width, points, channels = panel_width(problem.columns, target), problem.points, problem.channels
    tile = choose_tile(prod(problem.patches), width, target)
    tiles, panels = ceil_div(prod(problem.patches), tile.rows), ceil_div(problem.columns, width)

    def cut(height: int, parts: int) -> Cut:
        blocks = ceil_div(tiles, height)
        rounds = ceil_div(blocks * parts * problem.groups, threads)
        height, own_panels = ceil_div(tiles, blocks), ceil_div(panels, parts)
        patches, weights = height * tile.rows, points * channels * own_panels * width
        scratch = patches * points * (channels + width)
        products = points * own_panels * height * (channels + 6) * tile.cycles
        transforms = 2.5 * points * patches * (channels + own_panels * width) / target.lanes
        spilled = weights * (scratch + weights > L2_FLOATS) + scratch * own_panels * (scratch > L2_FLOATS * 0.75)
        traffic = spilled / FLOATS_PER_CYCLE_FROM_L3
        usual = transforms + max(products, traffic) + 0.3 * traffic + 300
        first = max(usual, transforms + weights / FLOATS_PER_CYCLE_FROM_MEMORY)
        return Cut(first + (rounds - 1) * (usual if blocks > 1 else first), tile, blocks, parts)

    heights = range(1, min(tiles, 12) + 1)
    return min(cut(height, parts) for height in heights for parts in {1, min(panels, threads), min(panels, 2)})


@dataclass(frozen=True)
class _Schedule(Bundle):
    down: Filtering
    across: Filtering
    pads: tuple[int, int]
    channels: int
    tile: Tile
    lines: int
    ragged: bool
    patches: tuple[int, ...]
    tasks: tuple[int, int, int]
    block_height: int


def winograd(
    problem: Problem,
    x: Region,
    zeros: Region,
    weights: Region,
    pads: tuple[int, int],
    out: Fusion[Region],
    target: Target,
) -> Launch:
    """x and `out` are (image, y, x, channel); `weights`, transformed, are (group, panel, point, channel, width)."""
    _, tile, blocks, parts = best_cut(problem, team().size, target)
    width, height = weights.shape[-1], ceil_div(ceil_div(prod(problem.patches), tile.rows), blocks)
    tasks = Runtime(problem.groups), Runtime(parts), Runtime(blocks)
    schedule = _Schedule(
        problem.down,
        problem.across,
        pads,
        problem.channels,
        tile,
        lines=ceil_div(width, CACHE_LINE * height),
        ragged=problem.columns % width != 0,
        patches=tuple(map(Runtime, problem.patches)),
        tasks=tasks,
        block_height=Runtime(height * tile.rows),
    )
    grouped = out.each(lambda region: region.split(3, (problem.groups, problem.columns)).view())
    scratch = height * tile.rows * sum(_patch_stride(problem.points, n) for n in (problem.channels, width))
    return Launch(_winograd, prod(tasks), (schedule, Image(x.view(), zeros.view()), weights.view(), grouped), scratch)


def _padded(channels: int) -> int:
    return ceil_div(channels, CACHE_LINE) * CACHE_LINE


def _patch_stride(points: int, channels: int) -> int:
    """An odd number of cache lines, so that a tile's rows do not compete for one set of the cache."""
    return (points * _padded(channels) // CACHE_LINE | 1) * CACHE_LINE


def _winograd(task: Task, s: _Schedule, image: Image, weights: View, out: Fusion[View]) -> None:
    tile, width, points = s.tile, s.tile.vectors * lane_count(), s.down.size * s.across.size
    (_, parts, blocks), (group, part, block) = s.tasks, unravel(task.number, s.tasks)
    tiles = (prod(s.patches) + (tile.rows - 1)) // tile.rows
    first_tile, end_tile = (tiles * b // blocks for b in (block, block + 1))
    first = first_tile * tile.rows
    count = least(end_tile * tile.rows, prod(s.patches)) - first

    def scratch(start: View, channels: int) -> View:
        strides = _patch_stride(points, channels), _padded(channels), 1
        return View(start.pointer, (s.block_height, points, channels), strides)

    inputs = scratch(View(task.scratch, (), ()), s.channels)
    products = scratch(inputs[s.block_height], width)

    for patch in loop(count):
        _transform_input(s, image, unravel(first + patch, s.patches), group * s.channels, inputs[patch])
    panels = View(weights[group].pointer, weights.shape[1:], (*(n * s.channels * width for n in (points, 1)), width, 1))
    for panel in loop(*(panels.shape[0] * p // parts for p in (part, part + 1))):
        for point in loop(points):
            lookahead = Lookahead(panels[panel, point + 1], end_tile - first_tile, width, s.lines)
            for top in loop(0, count, tile.rows):
                rows = [inputs.shifted(top)[r, point] for r in range(tile.rows)]
                sums = multiply(rows, panels[panel, point], tile.vectors, unrolling(s.channels), lookahead)
                for r, row in enumerate(sums):
                    for v, total in enumerate(row):
                        products.shifted(top)[r, point].store(Lanes(v * lane_count()), total)
        for patch in loop(count):
            _transform_output(s, products[patch], unravel(first + patch, s.patches), group, panel * width, out)


def _transform_input(s: _Schedule, image: Image, patch: Sequence[Index], channel: Index, points: View) -> None:
    n, top, left = patch[0], patch[1] * s.down.outputs - s.pads[0], patch[2] * s.across.outputs - s.pads[1]
    for i in loop(s.down.size):
        pixels = [image.pixel(n, top + i, left + j).shifted(channel) for j in range(s.across.size)]
        for lanes in vectors(0, s.channels):
            row = [pixel.load(lanes) for pixel in pixels]
            for j, value in enumerate(s.across.transform_inputs(row) if len(row) > 1 else row):
                points.shifted(i * s.across.size)[j].store(Lanes(lanes.start), value)
    _transform_columns(s, points, s.down.transform_inputs)


def _transform_output(
    s: _Schedule, points: View, patch: Sequence[Index], group: Index, channel: Index, out: Fusion[View]
) -> None:
    n, top, left = patch[0], patch[1] * s.down.outputs, patch[2] * s.across.outputs
    _, height, width, _, columns = out.results[0].shape
    _transform_columns(s, points, s.down.transform_products)
    for i in loop(least(s.down.outputs, height - top)):
        pixels = [out[n, top + i, left + j, group] for j in range(s.across.outputs)]
        for start in loop(0, least(points.shape[1], columns - channel), lane_count()):
            lanes = Lanes(channel + start, columns - channel - start if s.ragged else None)
            row = [points.shifted(i * s.across.size)[j].load(Lanes(start)) for j in range(s.across.size)]
            for j, value in enumerate(s.across.transform_products(row) if len(row) > 1 else row):
                with when(j == 0 or Int.of(left + j) < width):
                    pixels[j].finish(lanes, value)


def _transform_columns(s: _Schedule, points: View, transform: Callable[[Sequence[Vec]], list[Vec]]) -> None:
    """Transform each column of a patch's points, in place."""
    if s.down.size > 1:
        for j in loop(s.across.size):
            column = [points.shifted(j)[i * s.across.size] for i in range(s.down.size)]
            for start in loop(0, points.shape[1], lane_count()):
                for cell, value in zip(column, transform([cell.load(Lanes(start)) for cell in column]), strict=False):
                    cell.store(Lanes(start), value)
