"""Convolution at stride 1 by Winograd's algorithm.

The output is cut into patches. A task takes a block of patches all the way, so that nothing leaves the cache in
between: it transforms their inputs, and then for each panel of output channels does one matrix product for each point
of the transform, transforms the products back and applies the epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffelite.jit import (
    Bundle,
    Index,
    Launch,
    Runtime,
    Target,
    Task,
    View,
    lane_count,
    least,
    loop,
    team,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Cut, Work, best_cut
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import CACHE_LINE, streaming
from caffelite.kernels.paired import ROW_NOTES, balance_rows, balancing_cycles, multiply_paired
from caffelite.kernels.patches import (
    LEAD,
    Filterings,
    corner_of,
    finish_patch,
    patch_strides,
    transform_cycles,
    transform_patch,
)
from caffelite.kernels.region import Region
from caffelite.kernels.tile import (
    Tile,
    choose_tile,
    multiply,
    row_stride,
    store_vectors,
    unrolling,
)
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image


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
        width, transform = tile.width, transform_cycles((self.down, self.across)) * tile.rows
        preparation = transform * ceil_div(channels, target.lanes) + self.paired * balancing_cycles(tile, channels)
        product = tile.cycles(channels) + transform * tile.vectors
        tiles, panels = ceil_div(prod(self.patches), tile.rows), ceil_div(self.columns, width)
        held, weights = tile.rows * (channels + width), channels * width
        return Work(self.groups, tiles, panels, points * preparation, points * product, points * held, points * weights)


@dataclass(frozen=True)
class _Schedule(Bundle):
    filterings: Filterings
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
    (_, cut), tile = best_cut(problem.work(target), team().size), problem.tile(target)
    lines, ragged = ceil_div(tile.width, CACHE_LINE * cut.height), problem.columns % tile.width != 0
    large, patches = x.size + out.results[0].size > 4 * L2_FLOATS, tuple(map(Runtime, problem.patches))
    if target.any_size:
        lines, large = ceil_div(tile.vectors, 2), False
    filterings = problem.down, problem.across
    schedule = _Schedule(filterings, pads, problem.channels, tile, cut, lines, ragged, large, patches)
    grouped = out.each(lambda y: y.split(3, (problem.groups, problem.columns)).transposed((3, 0, 1, 2, 4)).view())
    panels = weights.view().fixing(strides={axis: weights.strides[axis] for axis in (1, 2, 3)})
    per_patch = sum(patch_strides(problem.points, n)[0] for n in (problem.channels, tile.width))
    scratch = cut.height * tile.rows * (per_patch + _note_strides(problem.points)[0])
    return Launch(_winograd, cut.tasks, (schedule, Image(x.view(), zeros.view()), panels, grouped), scratch)


def _note_strides(points: int) -> tuple[int, int, int]:
    room = points + CACHE_LINE  # notes are written as whole vectors
    return row_stride(ROW_NOTES * room), room, 1


def _winograd(task: Task, s: _Schedule, image: Image, weights: View, out: Fusion[View]) -> None:
    (down, across), tile = s.filterings, s.tile
    group, (first_panel, end_panel), (first_tile, end_tile) = s.cut.share(task)
    points, tiles, last_patch = down.size * across.size, end_tile - first_tile, prod(s.patches) - 1
    first, count = first_tile * tile.rows, tiles * tile.rows
    inputs = View(task.scratch, (count, points, s.channels), patch_strides(points, s.channels))
    products = View(inputs[count].pointer, (count, points, tile.width), patch_strides(points, tile.width))
    notes = View(products[count].pointer, (count, ROW_NOTES, points), _note_strides(points))

    def corners(patch: Index, pads: tuple[int, int]) -> tuple[list[Index], list[Index] | None]:
        coming = corner_of(s.filterings, patch + LEAD, s.patches, pads) if s.large else None
        return corner_of(s.filterings, patch, s.patches, pads), coming

    for patch in loop(count):  # the last tile is filled up with the last patch
        corner, coming = corners(least(first + patch, last_patch), s.pads)
        size, channels = (down.size, across.size), (group * s.channels, s.channels)
        transform_patch(s.filterings, Filtering.transform_inputs, size, image, corner, channels, inputs[patch], coming)
        if tile.paired:  # now, while the patch is in the first cache
            together = max(n for n in range(1, min(lane_count(), 12) + 1) if points % n == 0)
            for point in loop(0, points, together):
                rows = inputs[patch].shifted(point)
                balance_rows([rows[n] for n in range(together)], rows, notes[patch].shifted(0, point))

    for panel in loop(first_panel, end_panel):
        for point in loop(points):
            ahead = [streaming(weights[group, panel, point + 1], tile.width // tiles, s.lines)]
            for top in loop(0, count, tile.rows):
                rows, matrix = inputs.shifted(top, point).transposed(0, 2), weights[group, panel, point]
                if tile.paired:
                    sums = multiply_paired(rows, notes.shifted(top, 0, point).transposed(1, 0), matrix, tile, ahead)
                else:
                    each = [rows[r] for r in range(tile.rows)]
                    sums = multiply(each, matrix, tile.vectors, unrolling(s.channels), ahead)
                for r, totals in enumerate(sums):
                    store_vectors(products.shifted(top, point)[r, 0], totals)
        for patch in loop(least(count, last_patch + 1 - first)):
            corner, coming = corners(first + patch, (0, 0))
            finish_patch(s.filterings, products[patch], corner, panel * tile.width, out[group], s.ragged, coming)
