"""Convolution at stride 1 by Winograd's algorithm.

The output is cut into patches. A task takes a block of patches all the way, so that nothing leaves the cache in
between: it transforms their inputs, and then for each panel of output channels does one matrix product for each point
of the transform, transforms the products back and applies the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Lanes,
    Launch,
    Pointer,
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
from caffelite.kernels.cutting import L2_FLOATS, Cut, Work, best_cut
from caffelite.kernels.formula import Fusion
from caffelite.kernels.paired import NOTES, balance, balancing_cycles, multiply_paired
from caffelite.kernels.region import Region
from caffelite.kernels.tile import CACHE_LINE, Lookahead, Tile, choose_tile, multiply, row_stride, unrolling
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image

_LEAD = 2  # patches by which prefetching is ahead
_TRANSFORM_CYCLES = 3.0  # for a vector of one point


class Problem(NamedTuple):
    down: Filtering
    across: Filtering
    shape: tuple[int, ...]
    """Images, height and width of the output."""
    groups: int
    channels: int
    columns: int
    """Input and output channels in a group."""
    paired: bool

    @property
    def points(self) -> int:
        return self.down.size * self.across.size

    @property
    def patches(self) -> tuple[int, int, int]:
        images, height, width = self.shape
        return images, ceil_div(height, self.down.outputs), ceil_div(width, self.across.outputs)

    def tile(self, target: Target) -> Tile:
        return choose_tile(prod(self.patches), self.channels, self.columns, self.paired, target)

    def work(self, target: Target) -> Work:
        tile, points, channels = self.tile(target), self.points, self.channels
        width, transform = tile.width, _TRANSFORM_CYCLES * tile.rows
        preparation = transform * ceil_div(channels, target.lanes) + self.paired * balancing_cycles(tile, channels)
        product = tile.cycles(channels) + transform * tile.vectors
        tiles, panels = ceil_div(prod(self.patches), tile.rows), ceil_div(self.columns, width)
        held, weights = tile.rows * (channels + width), channels * width
        return Work(self.groups, tiles, panels, points * preparation, points * product, points * held, points * weights)


@dataclass(frozen=True)
class _Schedule(Bundle):
    down: Filtering
    across: Filtering
    pads: tuple[int, int]
    channels: int
    tile: Tile
    cut: Cut
    lines: int
    ragged: bool
    large: bool
    """Whether the images are beyond the core's own caches, so that the coming patches' pixels are prefetched."""
    patches: tuple[int, ...]


def winograd(
    problem: Problem,
    x: Region,
    zeros: Region,
    weights: Region,
    pads: tuple[int, int],
    out: Fusion[Region],
    target: Target,
) -> Launch:
    """x and `out` are (image, y, x, channel); `weights`, transformed, are (group, panel, point, depth, width)."""
    (_, cut), tile, width = best_cut(problem.work(target), team().size), problem.tile(target), weights.shape[-1]
    lines, ragged = ceil_div(width, CACHE_LINE * cut.height), problem.columns % width != 0
    large = x.size + out.results[0].size > 4 * L2_FLOATS
    patches = tuple(map(Runtime, problem.patches))
    schedule = _Schedule(problem.down, problem.across, pads, problem.channels, tile, cut, lines, ragged, large, patches)
    grouped = out.each(lambda region: region.split(3, (problem.groups, problem.columns)).view())
    panels = weights.view().fixing(strides={axis: weights.strides[axis] for axis in (1, 2, 3)})
    per_patch = sum(row_stride(problem.points * _padded(n)) for n in (problem.channels, width))
    scratch = cut.height * tile.rows * (per_patch + _note_strides(problem.points)[0])
    return Launch(_winograd, cut.tasks, (schedule, Image(x.view(), zeros.view()), panels, grouped), scratch)


def _padded(channels: int) -> int:
    return ceil_div(channels, CACHE_LINE) * CACHE_LINE


def _note_strides(points: int) -> tuple[int, int, int]:
    room = points + CACHE_LINE  # notes are written as whole vectors
    return row_stride(NOTES * room), room, 1


def _winograd(task: Task, s: _Schedule, image: Image, weights: View, out: Fusion[View]) -> None:
    tile, width, points = s.tile, s.tile.width, s.down.size * s.across.size
    group, (first_panel, end_panel), (first_tile, end_tile) = s.cut.share(task)
    first, tiles, last_patch = first_tile * tile.rows, end_tile - first_tile, prod(s.patches) - 1

    def scratch(start: Pointer, channels: int) -> View:
        return View(
            start, (tiles * tile.rows, points, channels), (row_stride(points * _padded(channels)), _padded(channels), 1)
        )

    inputs = scratch(task.scratch, s.channels)
    products = scratch(inputs[tiles * tile.rows].pointer, width)
    notes = View(products[tiles * tile.rows].pointer, (tiles * tile.rows, NOTES, points), _note_strides(points))

    for patch in loop(tiles * tile.rows):  # the last tile is filled up with the last patch
        at = unravel(least(first + patch, last_patch), s.patches)
        _transform_input(s, image, at, group * s.channels, inputs[patch])
        if tile.paired:  # now, while the patch is in the first cache
            together = max(n for n in range(1, min(lane_count(), 12) + 1) if points % n == 0)
            for point in loop(0, points, together):
                rows = inputs[patch].shifted(point)
                balance([rows[n] for n in range(together)], rows, notes[patch].shifted(0, point))
    for panel in loop(first_panel, end_panel):
        for point in loop(points):
            matrix = weights[group, panel, point]
            lookahead = Lookahead(weights[group, panel, point + 1], tiles, width, s.lines)
            for number in loop(tiles):
                rows = inputs.shifted(number * tile.rows).transposed(1, 0, 2)[point]
                if tile.paired:
                    its_notes = notes.shifted(number * tile.rows).transposed(2, 1, 0)[point]
                    sums = multiply_paired(rows, its_notes, matrix, tile, lookahead)
                else:
                    each = [rows[r] for r in range(tile.rows)]
                    sums = multiply(each, matrix, tile.vectors, unrolling(s.channels), lookahead)
                for r, row in enumerate(sums):
                    for v, total in enumerate(row):
                        products.shifted(number * tile.rows)[r, point].store(Lanes(v * lane_count()), total)
        for patch in loop(least(tiles * tile.rows, last_patch + 1 - first)):
            _transform_output(s, products[patch], unravel(first + patch, s.patches), group, panel * width, out)


def _transform_input(s: _Schedule, image: Image, patch: Sequence[Index], channel: Index, points: View) -> None:
    n, top, left = patch[0], patch[1] * s.down.outputs - s.pads[0], patch[2] * s.across.outputs - s.pads[1]
    for i in loop(s.down.size):
        pixels = [image.pixel(n, top + i, left + j).shifted(channel) for j in range(s.across.size)]
        for lanes in vectors(0, s.channels):
            row = [pixel.load(lanes) for pixel in pixels]
            for pixel in pixels[-s.across.outputs :] * s.large:
                pixel.shifted(image.pixels.strides[2] * (_LEAD * s.across.outputs))[lanes.start].prefetch()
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
                if s.large:
                    out.results[0][n, top + i, left + (j + _LEAD * s.across.outputs), group, lanes.start].prefetch()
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
