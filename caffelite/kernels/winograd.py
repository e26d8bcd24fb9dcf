"""Convolution at stride 1 by Winograd's algorithm.

The output is cut into patches. A task takes a block of patches all the way, so that nothing leaves the cache in
between: it transforms their inputs, and then for each panel of output channels does one matrix product for each point
of the transform, transforms the products back and applies the epilogue. Outputs that the rounding of their patch would
swamp (see `magnitudes.py`) are then computed again as direct sums.

With few patches, fetching the transformed weights would take longer than multiplying by them. The task then transforms
the plain ones as it goes. So one algorithm suits a layer at every size, and a pixel's bits do not depend on the batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from caffelite.ir.records import record
from caffelite.ir.sizes import ceil_div, hint, is_symbolic
from caffelite.ir.window import Window
from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Launch,
    Mask,
    Task,
    Var,
    Vec,
    View,
    Words,
    grid,
    least,
    loop,
    runtime,
    set_bits,
    unravel,
    vectors,
    when,
)
from caffelite.kernels.cutting import Cut, Work, cut_for
from caffelite.kernels.filters import transform_row
from caffelite.kernels.formula import Fusion
from caffelite.kernels.image import Image
from caffelite.kernels.lookahead import CACHE_LINE, streaming
from caffelite.kernels.machine import Machine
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
    best_tile,
    fitted,
    multiply,
    row_stride,
    store_vectors,
    tallest_tile,
    unrolling,
    vectors_of,
)
from caffelite.kernels.toom_cook import Filtering

_CHUNK_FLOATS = 512  # of one point's weights: so a row of points stays in the first cache, beside its taps
_UNROLL = 4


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
    in_task: bool = False
    """Whether each task transforms the weights that it needs."""
    slim: bool = False
    """Whether its panels are only two vectors wide, which gives threads more of them to share."""

    @property
    def name(self) -> str:
        return f"F({self.down.outputs}x{self.across.outputs}, {self.down.taps}x{self.across.taps})"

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

    def tile(self, machine: Machine) -> Tile:
        return fitted(self._tallest(machine), prod(self.patches), self.channels, machine, self.panels(machine))

    def panels(self, machine: Machine) -> int:
        """How many there are in all groups."""
        return self.groups * ceil_div(self.columns, self._tallest(machine).width)

    def _tallest(self, machine: Machine) -> Tile:
        return tallest_tile(2, machine) if self.slim else best_tile(self.channels, self.columns, machine)

    def chunk(self, machine: Machine) -> int:
        """How many channels' weights a task would transform at once, or 0 if no number suits."""
        chunk = gcd(self.channels, _CHUNK_FLOATS // (2 * machine.lanes))
        return chunk if chunk >= 2 * _UNROLL else 0

    def work(self, machine: Machine) -> Work:
        tile, points, channels = self.tile(machine), self.points, self.channels
        width, transform = tile.width, transform_cycles((self.down, self.across), machine.costs) * tile.rows
        preparation = points * transform * ceil_div(channels, machine.lanes)
        product, weights, warming = tile.cycles(channels, machine), points * channels * width, 0.0
        if self.in_task:
            chunk = self.chunk(machine)
            product, weights = channels // chunk * tile.cycles(chunk, machine), self.taps * channels * width
            warming = machine.costs.filter_transform * points * channels * tile.vectors
        product = points * (product + transform * tile.vectors)
        tiles, panels = ceil_div(prod(self.patches), tile.rows), ceil_div(self.columns, width)
        held = points * tile.rows * (channels + width)
        return Work(self.groups, tiles, panels, preparation, product, held, weights, warming)


@record
class _Schedule(Bundle):
    filterings: Filterings
    windows: tuple[Window, Window]
    pads: tuple[int, int]
    channels: int
    tile: Tile
    remainders: tuple[int, ...]
    """The numbers of patches that may be left for a last, shorter tile."""
    cut: Cut
    chunk: int
    """How many channels' weights are transformed at once, or 0 if they come transformed."""
    lines: int
    """Prefetches of weights in each step."""
    ragged: bool
    large: bool
    """Whether the images are beyond the core's own caches, so that the coming patches' pixels are prefetched."""
    patches: tuple[int, ...]


def winograd(
    problem: Problem,
    x: Region,
    zeros: Region,
    taps: Region,
    transform: Region,
    pads: tuple[int, int],
    out: Fusion[Region],
    machine: Machine,
) -> Launch:
    """x and `out` are (image, y, x, channel), and `taps` are (group, panel, channel, y, x, width).

    `transform` is theirs, as (group, panel, point, channel, width), or for a problem `in_task` the first filtering's G.
    """
    cut, tile = cut_for(problem.work(machine), machine), problem.tile(machine)
    lines = ceil_div(tile.width, CACHE_LINE * (2 if is_symbolic(cut.height) else hint(cut.height)))
    ragged, large = problem.columns % tile.width != 0, hint(x.size + out.results[0].size) > 4 * machine.caches.room
    patches = tuple(map(runtime, problem.patches))
    chunk = problem.chunk(machine) if problem.in_task else 0
    if chunk:
        lines = ceil_div(_UNROLL * problem.taps * tile.width, problem.points * CACHE_LINE)
    filterings, left = (problem.down, problem.across), prod(problem.patches) % tile.rows
    remainders = tuple(n for n in range(1, tile.rows) if is_symbolic(left) or n == hint(left))
    schedule = _Schedule(
        filterings, problem.windows, pads, problem.channels, tile, remainders, cut, chunk, lines, ragged, large, patches
    )
    grouped = out.each(lambda y: y.split(3, (problem.groups, problem.columns)).transposed((3, 0, 1, 2, 4)).view())
    weights = (w.view().fixing({-1: w.shape[-1]}, dict(enumerate(w.strides[1:], 1))) for w in (taps, transform))
    per_patch = sum(patch_strides(problem.points, n)[0] for n in (problem.channels, tile.width))
    per_patch += 2 * problem.down.outputs * problem.across.outputs  # a word for each output that may be swamped
    scratch = cut.height * tile.rows * per_patch + problem.across.size * row_stride(chunk * tile.width)
    return Launch(_winograd, cut.tasks, (schedule, Image(x.view(), zeros.view()), *weights, grouped), scratch)


def _winograd(task: Task, s: _Schedule, image: Image, taps: View, transform: View, out: Fusion[View]) -> None:
    (down, across), tile = s.filterings, s.tile
    group, panels, (first_tile, end_tile) = s.cut.share(task)
    points, first, out = down.size * across.size, first_tile * tile.rows, out[group]
    count = least(end_tile * tile.rows, prod(s.patches)) - first
    inputs = View(task.scratch, (count, points, s.channels), patch_strides(points, s.channels))
    room = (end_tile - first_tile) * tile.rows  # the direct sums below take a whole tile of products
    products = View(inputs[room].pointer, (count, points, tile.width), patch_strides(points, tile.width))
    strides = row_stride(s.chunk * tile.width), tile.width, 1
    filters = View(products[room].pointer, (across.size, s.chunk, tile.width), strides)
    swamped = _Outputs(Words(filters[across.size].pointer), out.results[0].shape[:3])

    def corners(patch: Index, pads: tuple[int, int]) -> tuple[list[Index], list[Index] | None]:
        coming = corner_of(s.filterings, patch + LEAD, s.patches, pads) if s.large else None
        return corner_of(s.filterings, patch, s.patches, pads), coming

    for patch in loop(count):
        corner, coming = corners(first + patch, s.pads)
        size, channels = (down.size, across.size), (group * s.channels, s.channels)
        magnitudes, forward = PatchMagnitudes(s.filterings, s.windows), Filtering.transform_inputs
        transform_patch(s.filterings, forward, size, image, corner, channels, inputs[patch], coming, magnitudes.notice)
        for output in set_bits(magnitudes.swamped()):
            n, top, left = corner_of(s.filterings, first + patch, s.patches, (0, 0))
            y, x = unravel(output, (down.outputs, across.outputs))
            swamped.add(n, top + y, left + x)

    for panel in loop(*panels):
        column = panel * tile.width
        if s.chunk:
            _multiply_by_taps(s, inputs, taps[group, panel], transform, filters, products)
        else:
            _multiply_by_points(s, inputs, transform[group, panel], products)
        for patch in loop(count):
            corner, coming = corners(first + patch, (0, 0))
            finish_patch(s.filterings, products[patch], corner, column, out, s.ragged, coming)
        for start in loop(0, swamped.count.value, tile.rows):
            places = [swamped[start + r] for r in range(tile.rows)]
            for r, totals in enumerate(_direct_sums(s, image, group, places, taps[group, panel])):
                store_vectors(products[r, 0], totals)
            for row in loop(tile.rows):
                for lanes in vectors(0, least(tile.width, out.results[0].shape[3] - column)):
                    out[swamped[start + row]].shifted(column).finish(lanes, products[row, 0].load(lanes))


def _multiply_by_points(s: _Schedule, inputs: View, weights: View, products: View) -> None:
    """For each point, the inputs (patch, point, channel) times the weights (point, channel, width)."""
    for point in loop(inputs.shape[1]):
        ahead = [streaming(weights[point + 1], s.tile.width // _tile_count(s, inputs), s.lines)]
        for rows, places in _tiles(s, inputs, products, point):
            sums = multiply(rows, weights[point], s.tile.vectors, unrolling(s.channels), ahead)
            for place, totals in zip(places, sums, strict=True):
                store_vectors(place, totals)


def _multiply_by_taps(s: _Schedule, inputs: View, taps: View, matrix: View, filters: View, products: View) -> None:
    """The same sums in the same order, from weights that pass through `filters` a chunk and a row at a time."""
    (down, across), inputs = s.filterings, replace(inputs, shape=(*inputs.shape[:2], s.chunk))
    pace = ceil_div(_UNROLL * down.taps * across.taps * s.tile.width, down.size * across.size) // _tile_count(s, inputs)
    for channel in loop(0, s.channels, s.chunk):
        started = Mask.of(Int.of(channel) > 0)
        ahead = [streaming(taps[channel + s.chunk], pace, s.lines, every=_UNROLL)]
        for y in loop(down.size):
            transform_row(s.filterings, taps.shifted(channel), matrix[y], filters, s.chunk)
            for x in loop(across.size):
                for rows, places in _tiles(s, inputs.shifted(0, 0, channel), products, y * across.size + x):
                    for row in rows:
                        row.shifted(2 * inputs.strides[1]).prefetch(nearest=True)
                    partial = [[started.select(total, 0.0) for total in vectors_of(p, s.tile.vectors)] for p in places]
                    sums = multiply(rows, filters[x], s.tile.vectors, _UNROLL, ahead, partial=partial)
                    for place, totals in zip(places, sums, strict=True):
                        store_vectors(place, totals)


def _tile_count(s: _Schedule, patches: View) -> Index:
    return (patches.shape[0] + (s.tile.rows - 1)) // s.tile.rows


def _tiles(s: _Schedule, inputs: View, products: View, point: Index) -> Iterator[list[list[View]]]:
    """Loop over the tiles of one point, giving the rows of each in the inputs and in the products."""

    def rows(top: Index, height: int) -> list[list[View]]:
        return [[patches.shifted(top, point)[r, 0] for r in range(height)] for patches in (inputs, products)]

    left = Int.of(inputs.shape[0]) % s.tile.rows
    whole = inputs.shape[0] - left
    for top in loop(0, whole, s.tile.rows):
        yield rows(top, s.tile.rows)
    for height in s.remainders:
        with when(left.equals(height)):
            yield rows(whole, height)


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
            factors = vectors_of(weights[channel, i, j], s.tile.vectors)
            accumulate(sums, [pixel[group * s.channels + channel] for pixel in pixels], factors)
    return [[total.value for total in totals] for totals in sums]
