"""Matrix products whose rows and depth are any strided axes.

That one kernel is InnerProduct and direct convolution, forward and backward: with a sliding-window view as the
left-hand side, rows are pixels and depth is taps and channels, or the other way round for the weights' gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from caffelite.jit import (
    Bundle,
    Index,
    Int,
    Launch,
    Target,
    Task,
    View,
    least,
    loop,
    team,
    unravel,
)
from caffelite.jit.elements import Element
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Cut, Work, best_cut
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import CACHE_LINE, covering, streaming
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import Tile, choose_tile, multiply, unrolling

_CYCLES_TO_FIND_A_ROW = 4
_MOST_LEEWAY = 128  # enough for one prefetch in each step, so deeper products can share a kernel


@dataclass(frozen=True)
class _Schedule(Bundle):
    tile: Tile
    cut: Cut
    batch_rank: int
    in_line: bool
    """Whether each tile lies along the last row axis, so that one address serves all of its rows."""
    unroll: int
    ahead: str
    """What is prefetched while tiles multiply: the next panel's "weights", or the next task's "rows"."""
    lines: int
    """Prefetches in each step."""
    leeway: int
    """The steps in which to prefetch the next tile of the epilogue's arrays, or 0 if they are in the core's caches."""
    ragged: bool
    """Whether the last panel has columns that do not exist."""
    packed: Element | None
    """The narrow type of which each float of the panels holds several, for a dot-product instruction."""


def product_work(batches: int, rows: int, depth: int, run: int, columns: int, tile: Tile) -> Work:
    """`run` is the length of the innermost depth axis."""
    held = tile.rows * min(depth, max(2 * run, depth // 4))
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    return Work(batches, tiles, panels, 0.0, tile.cycles(depth), max(held, 1), depth * tile.width)


def product(a: Region, panels: Region, out: Fusion[Region], batch_rank: int, target: Target) -> Launch:
    """out[batch, rows, column] = the sum over depth of a[batch, rows, depth] * b[batch, depth, column].

    Each of batch, rows and depth is any number of axes. `panels` is b, packed as (batch, panel, depth, width). If it
    is narrow, a last axis holds a float's worth of neighbours in depth, and `a` has only the first of each such group.
    """
    depth_axis = len(out.results[0].shape) - 1
    # The axes of windows merge only by accidents of size, which a kernel for any size must not depend on.
    windowed = target.any_size and a.shape[depth_axis] > 1 and prod(a.shape[depth_axis + 1 :]) > 1
    (a,) = coalesced([a], depth_axis + windowed, len(a.shape))
    depth_shape, regions = a.shape[depth_axis:], [a, *out.arrays]
    merged = coalesced(regions, batch_rank, depth_axis)
    a, *arrays = regions if target.any_size and (windowed or len(merged[1].shape) > batch_rank + 2) else merged
    *lines, length, columns = arrays[0].shape[batch_rank:]
    depth, rows = prod(depth_shape), prod(lines) * length
    operands = a, panels.split(2, depth_shape), out.holding(arrays), batch_rank, target

    # Tiles either take the rows as they come or stay in line, which is quicker but repeats some rows.
    flat, lined = (choose_tile(n, depth, columns, target) for n in (rows, length))
    tiles = ceil_div(rows, flat.rows), prod(lines) * ceil_div(length, lined.rows)
    flat_cycles = flat.cycles(depth) * 1.05 + _CYCLES_TO_FIND_A_ROW * flat.rows * (len(lines) + 1)
    in_line = length >= lined.rows and tiles[1] * lined.cycles(depth) <= tiles[0] * flat_cycles
    launch = _launch((flat, lined)[in_line], tiles[in_line], in_line, *operands)
    if target.any_size and length > 1:
        return replace(launch, standby=_launch(flat, tiles[not in_line], not in_line, *operands))
    return launch


def _launch(
    tile: Tile, tiles: int, in_line: bool, a: Region, b: Region, out: Fusion[Region], batch_rank: int, target: Target
) -> Launch:
    *_, columns = shape = out.results[0].shape
    line_axis, depth_shape = len(shape) - 2, a.shape[len(shape) - 1 :]
    depth, run, packed = prod(depth_shape), depth_shape[-1], b.element
    if packed:
        group = b.shape[-1]
        b = Region(b.buffer, b.offset // group, b.shape[:-1], tuple(stride // group for stride in b.strides[:-1]))
    _, cut = best_cut(product_work(b.shape[0], tiles * tile.rows, depth, run, columns, tile), team().size)
    large = a.size * run // max(depth, 1) + prod(shape) > 4 * L2_FLOATS and not target.any_size
    ahead, lines = "weights", int(b.size > L2_FLOATS // 4)
    if large and in_line and run == depth and cut.blocks > 4 * team().size:
        ahead, lines = "rows", 1
    elif not target.any_size:
        lines *= ceil_div(tile.width, CACHE_LINE * cut.height) * (cut.height > 1)
    leeway, ragged = large * min(depth, _MOST_LEEWAY), columns % tile.width != 0
    schedule = _Schedule(tile, cut, batch_rank, in_line, unrolling(run), ahead, lines, leeway, ragged, packed)

    strides = {axis: a.strides[axis] for axis, fixed in ((line_axis, in_line), (-1, packed)) if fixed}
    left = a.view().fixing(sizes={-1: run} if run == schedule.unroll else {}, strides=strides)
    arguments = schedule, left, b.view().fixing(strides={-2: tile.width}), out.each(Region.view)
    return Launch(_product, cut.tasks, arguments)


def _product(task: Task, s: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    tile, width = s.tile, s.tile.width
    batch, (first_panel, end_panel), (first_tile, end_tile) = s.cut.share(task)
    at = unravel(batch, a.shape[: s.batch_rank])
    a, b, out = a[at], b[batch], out[at]
    *row_shape, columns = out.results[0].shape
    streams = [view for view in out.arrays if view.varies_along(len(row_shape) - 1)]

    if s.ahead == "rows":
        next_rows, panels = _rows(s, a, end_tile, row_shape)[0], end_panel - first_panel
        lookahead = streaming(next_rows, (panels + (tile.rows - 1)) // panels, s.lines)
    for panel in loop(first_panel, end_panel):
        if s.ahead == "weights":
            lookahead = streaming(b[(Int.of(panel) + 1) % s.cut.panels], width // (end_tile - first_tile), s.lines)
        for number in loop(first_tile, end_tile):
            lookaheads = [lookahead]
            if s.leeway:
                coming = [_block(s, view, number + 1, row_shape).shifted(0, panel * width) for view in streams]
                lookaheads.append(covering(coming, tile.rows, width, s.leeway))
            sums = multiply(_rows(s, a, number, row_shape), b[panel], tile.vectors, s.unroll, lookaheads, s.packed)
            destinations = zip(*(_rows(s, view, number, row_shape) for view in out.arrays), strict=True)
            for views, totals in zip(destinations, sums, strict=True):
                out.holding(views).finish_run(panel * width, totals, columns if s.ragged else None)


def _rows(s: _Schedule, view: View, number: Index, shape: Sequence[Index]) -> list[View]:
    """A tile's rows. At an edge it repeats rows, and so stores the same results twice."""
    height = s.tile.rows
    if not s.in_line:
        return [view[unravel(least(number * height + r, prod(shape) - 1), shape)] for r in range(height)]
    *line, place = unravel(number, (*shape[:-1], (shape[-1] + (height - 1)) // height))
    first = view[tuple(line)].shifted(least(place * height, shape[-1] - height))
    return [first[r] for r in range(height)]


def _block(s: _Schedule, view: View, number: Index, shape: Sequence[Index]) -> View:
    """A tile's rows as if they were evenly spaced, which is near enough for prefetching."""
    return replace(_rows(s, view, number, shape)[0], shape=view.shape[-2:], strides=view.strides[-2:])
