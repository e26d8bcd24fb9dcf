"""Convolution at stride 1 by Winograd's algorithm.

The output is cut into patches. A task takes a block of patches all the way, so that nothing leaves the cache in
between: it transforms their inputs, and then for each panel of output channels does one matrix product for each point
of the transform, transforms the products back and applies the epilogue. Outputs that the rounding of their patch would
swamp (see `magnitudes.py`) are then computed again as direct sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Launch,
    Runtime,
    Target,
    Task,
    Var,
    Vec,
    View,
    Words,
    grid,
    least,
    loop,
    set_bits,
    team,
    unravel,
    vectors,
    when,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Cut, Work, best_cut
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import CACHE_LINE, streaming
from caffelite.kernels.magnitudes import PatchMagnitudes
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
    accumulate,
    choose_tile,
    multiply,
    store_vectors,
    unrolling,
    vectors_of,
)
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.window import Image, Window


class Problem(NamedTuple):
    down: Filtering
    across: Filtering
    windows: tuple[Window, Window]
    """The convolution's own. With a stride, each block of that size has been folded into one pixel."""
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
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def patches(self) -> tuple[int, int, int]:
        images, height, width = self.shape
        return images, ceil_div(height, self.down.outputs), ceil_div(width, self.across.outputs)

    def tile(self, target: Target) -> Tile:
        return choose_tile(prod(self.patches), self.channels, self.columns, target)

    def work(self, target: Target) -> Work:
        tile, points, channels = self.tile(target), self.points, self.channels
        width, transform = tile.width, transform_cycles((self.down, self.across)) * tile.rows
        preparation = transform * ceil_div(channels, target.lanes)
        product = tile.cycles(channels) + transform * tile.vectors
        tiles, panels = ceil_div(prod(self.patches), tile.rows), ceil_div(self.columns, width)
        held, weights = tile.rows * (channels + width), channels * width
        return Work(self.groups, tiles, panels, points * preparation, points * product, points * held, points * weights)


@dataclass(frozen=True)
class _Schedule(Bundle):
    filterings: Filterings
    windows: tuple[Window, Window]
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
    plain: Region,
    pads: tuple[int, int],
    out: Fusion[Region],
    target: Target,
) -> Launch:
    """x and `out` are (image, y, x, channel); `weights` are (group, panel, point, channel, width).

    `plain` are the weights before their transform, as (group, panel, tap and channel, width).
    """
    (_, cut), tile = best_cut(problem.work(target), team().size), problem.tile(target)
    lines, ragged = ceil_div(tile.width, CACHE_LINE * cut.height), problem.columns % tile.width != 0
    large, patches = x.size + out.results[0].size > 4 * L2_FLOATS, tuple(map(Runtime, problem.patches))
    if target.any_size:
        lines, large = ceil_div(tile.vectors, 2), False
    filterings = problem.down, problem.across
    schedule = _Schedule(filterings, problem.windows, pads, problem.channels, tile, cut, lines, ragged, large, patches)
    grouped = out.each(lambda y: y.split(3, (problem.groups, problem.columns)).transposed((3, 0, 1, 2, 4)).view())
    panels = weights.view().fixing(strides={axis: weights.strides[axis] for axis in (1, 2, 3)})
    per_patch = sum(patch_strides(problem.points, n)[0] for n in (problem.channels, tile.width))
    per_patch += 2 * problem.down.outputs * problem.across.outputs  # a word for each output that may be swamped
    taps = plain.split(2, (problem.down.taps, problem.across.taps, problem.channels)).view()
    arguments = schedule, Image(x.view(), zeros.view()), panels, taps, grouped
    return Launch(_winograd, cut.tasks, arguments, scratch=cut.height * tile.rows * per_patch)


def _winograd(task: Task, s: _Schedule, image: Image, weights: View, plain: View, out: Fusion[View]) -> None:
    (down, across), tile = s.filterings, s.tile
    group, panels, (first_tile, end_tile) = s.cut.share(task)
    points, tiles, last_patch = down.size * across.size, end_tile - first_tile, prod(s.patches) - 1
    first, count = first_tile * tile.rows, tiles * tile.rows
    inputs = View(task.scratch, (count, points, s.channels), patch_strides(points, s.channels))
    products = View(inputs[count].pointer, (count, points, tile.width), patch_strides(points, tile.width))
    swamped = _Outputs(Words(products[count].pointer), out.results[0].shape[1:4])

    def corners(patch: Index, pads: tuple[int, int]) -> tuple[list[Index], list[Index] | None]:
        coming = corner_of(s.filterings, patch + LEAD, s.patches, pads) if s.large else None
        return corner_of(s.filterings, patch, s.patches, pads), coming

    for patch in loop(count):  # the last tile is filled up with the last patch
        corner, coming = corners(least(first + patch, last_patch), s.pads)
        size, channels = (down.size, across.size), (group * s.channels, s.channels)
        magnitudes, forward = PatchMagnitudes(s.filterings, s.windows), Filtering.transform_inputs
        transform_patch(s.filterings, forward, size, image, corner, channels, inputs[patch], coming, magnitudes.notice)
        for output in set_bits(magnitudes.swamped()):
            n, top, left = corner_of(s.filterings, first + patch, s.patches, (0, 0))
            y, x = unravel(output, (down.outputs, across.outputs))
            swamped.add(n, top + y, left + x)

    for panel in loop(*panels):
        for point in loop(points):
            ahead = [streaming(weights[group, panel, point + 1], tile.width // tiles, s.lines)]
            for top in loop(0, count, tile.rows):
                rows = [inputs.shifted(top, point)[r, 0] for r in range(tile.rows)]
                sums = multiply(rows, weights[group, panel, point], tile.vectors, unrolling(s.channels), ahead)
                for r, totals in enumerate(sums):
                    store_vectors(products.shifted(top, point)[r, 0], totals)
        for patch in loop(least(count, last_patch + 1 - first)):
            corner, coming = corners(first + patch, (0, 0))
            finish_patch(s.filterings, products[patch], corner, panel * tile.width, out[group], s.ragged, coming)
        for start in loop(0, swamped.count.value, tile.rows):
            places = [swamped[start + r] for r in range(tile.rows)]
            for r, totals in enumerate(_direct_sums(s, image, group, places, plain[group, panel])):
                store_vectors(products[r, 0], totals)
            for row in loop(tile.rows):
                destination, column = out[group, *swamped[start + row]].shifted(panel * tile.width), panel * tile.width
                for lanes in vectors(0, least(tile.width, destination.results[0].shape[0] - column)):
                    destination.finish(lanes, products[row, 0].load(lanes))


class _Outputs:
    """A list of output pixels, in scratch memory."""

    def __init__(self, words: Words, shape: tuple[Index, ...]) -> None:
        self._words, self._shape = words, shape
        self.count = Var(Int.of(0))

    def add(self, n: Index, y: Index, x: Index) -> None:
        """Unless it lies beyond the result's edges."""
        images, height, width = self._shape
        with when((Int.of(n) < images) & (Int.of(y) < height) & (Int.of(x) < width)):
            self._words[self.count.value] = (n * height + y) * width + x
            self.count.value += 1

    def __getitem__(self, number: Index) -> tuple[Index, ...]:
        """The image, y and x. Beyond the list's end, the last entry repeats."""
        return unravel(self._words[least(number, self.count.value - 1)], self._shape)


def _direct_sums(
    s: _Schedule, image: Image, group: Index, places: list[tuple[Index, ...]], weights: View
) -> list[list[Vec]]:
    """A tile of outputs by the definition, over the true taps alone: a zero that folding added may meet a NaN."""
    down, across = s.windows
    run = s.channels // (down.stride * across.stride)
    sums = [[Var(Vec.of(0.0)) for _ in range(s.tile.vectors)] for _ in places]
    for row, column in grid((down.size, across.size)):
        i, j = row // down.stride, column // across.stride
        first = (column % across.stride * down.stride + row % down.stride) * run
        pixels = [image.pixel(n, y + i - s.pads[0], x + j - s.pads[1]) for n, y, x in places]
        for channel in loop(first, first + run):
            factors = vectors_of(weights[i, j, channel], s.tile.vectors)
            accumulate(sums, [pixel[group * s.channels + channel] for pixel in pixels], factors)
    return [[total.value for total in totals] for totals in sums]
