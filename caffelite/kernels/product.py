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
    Lanes,
    Launch,
    Target,
    Task,
    Vec,
    View,
    grid,
    lane_count,
    least,
    loop,
    team,
    unravel,
    vectors,
)
from caffelite.kernels.blocks import ceil_div
from caffelite.kernels.cutting import L2_FLOATS, Cut, Work, best_cut
from caffelite.kernels.formula import Fusion
from caffelite.kernels.paired import NOTES, balance, balancing_cycles, multiply_paired
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import CACHE_LINE, Lookahead, Tile, choose_tile, multiply, row_stride, unrolling

_CYCLES_TO_FIND_A_ROW = 4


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
    large: bool
    """Whether the epilogue's arrays are beyond the core's own caches."""
    ragged: bool
    """Whether the last panel has columns that do not exist."""


def product_work(batches: int, rows: int, depth: int, run: int, columns: int, tile: Tile) -> Work:
    """`run` is the length of the innermost depth axis."""
    preparation = 0.0
    if tile.paired:
        gathering = 0 if run == depth else 1.5 * tile.rows * depth / run * ceil_div(run, tile.lanes)
        preparation = gathering + balancing_cycles(tile, depth)
    held = tile.rows * (depth if tile.paired else min(depth, max(2 * run, depth // 4)))
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    return Work(batches, tiles, panels, preparation, tile.cycles(depth), max(held, 1), depth * tile.width)


def product(a: Region, panels: Region, out: Fusion[Region], batch_rank: int, paired: bool, target: Target) -> Launch:
    """out[batch, rows, column] = the sum over depth of a[batch, rows, depth] * b[batch, depth, column].

    Each of batch, rows and depth is any number of axes. `panels` is b, packed as (batch, panel, depth, width).
    """
    depth_axis = len(out.results[0].shape) - 1
    (a,) = coalesced([a], depth_axis, len(a.shape))
    depth_shape = a.shape[depth_axis:]
    a, *arrays = coalesced([a, *out.arrays], batch_rank, depth_axis)
    *row_shape, columns = arrays[0].shape[batch_rank:]
    depth, width = prod(depth_shape), panels.shape[-1]

    tile, in_line, tiles = _tiling(row_shape, depth, columns, paired, target)
    work = product_work(panels.shape[0], tiles * tile.rows, depth, depth_shape[-1], columns, tile)
    _, cut = best_cut(work, team().size)
    large = a.size // max(1, depth // depth_shape[-1]) + arrays[0].size > 4 * L2_FLOATS
    ahead, lines = "weights", 0
    if large and in_line and len(depth_shape) == 1 and cut.blocks > 4 * team().size:
        ahead, lines = "rows", 1
    elif panels.size > L2_FLOATS // 4 and cut.height > 1:
        lines = ceil_div(width, CACHE_LINE * cut.height)
    unroll, ragged = unrolling(depth_shape[-1]), columns % width != 0
    schedule = _Schedule(tile, cut, batch_rank, in_line, unroll, ahead, lines, large, ragged)

    left, line_axis = a.view(), len(a.shape) - len(depth_shape) - 1
    if paired or depth_shape[-1] == schedule.unroll:
        left = left.fixing(sizes=dict(enumerate(depth_shape, line_axis + 1)) if paired else {-1: schedule.unroll})
    if in_line and not paired:
        left = left.fixing(strides={line_axis: a.strides[line_axis]})
    right = (panels if paired else panels.split(2, depth_shape)).view().fixing(strides={-2: width})
    scratch = cut.height * (tile.rows * row_stride(depth + target.lanes) + NOTES * target.lanes) * paired
    return Launch(_product, cut.tasks, (schedule, left, right, out.holding(arrays).each(Region.view)), scratch)


def _tiling(row_shape: Sequence[int], depth: int, columns: int, paired: bool, target: Target) -> tuple[Tile, bool, int]:
    """The tile, whether it stays in line, and how many there are. Staying in line may repeat some rows."""
    *lines, length = row_shape
    flat, lined = (choose_tile(rows, depth, columns, paired, target) for rows in (prod(row_shape), length))
    flat_tiles, lined_tiles = ceil_div(prod(row_shape), flat.rows), prod(lines) * ceil_div(length, lined.rows)
    searching = _CYCLES_TO_FIND_A_ROW * flat.rows * len(row_shape)
    if lined_tiles * lined.cycles(depth) <= flat_tiles * (flat.cycles(depth) * (1 if paired else 1.05) + searching):
        return lined, True, lined_tiles
    return flat, False, flat_tiles


def _product(task: Task, s: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    tile, width = s.tile, s.tile.width
    batch, (first_panel, end_panel), (first_tile, end_tile) = s.cut.share(task)
    at = unravel(batch, a.shape[: s.batch_rank])
    a, b, out = a[at], b[batch], out[at]
    *row_shape, columns = out.results[0].shape
    depth_shape = a.shape[len(row_shape) :]

    if tile.paired:
        for number in loop(first_tile, end_tile):
            rows = _rows(s, a, number, row_shape)
            staged, notes = _stage(task, tile, depth_shape, number - first_tile)
            balance(_gathered(rows, staged), staged, notes)
    if s.ahead == "rows":
        next_rows, panels = _rows(s, a, end_tile, row_shape)[0], end_panel - first_panel
        lookahead = Lookahead(next_rows, (panels + (tile.rows - 1)) // panels, s.lines)
    for panel in loop(first_panel, end_panel):
        if s.ahead == "weights":
            lookahead = Lookahead(b[(Int.of(panel) + 1) % s.cut.panels], width // (end_tile - first_tile), s.lines)
        for number in loop(first_tile, end_tile):
            for view in out.arrays * s.large:
                for row in _rows(s, view, number, row_shape) * view.varies_along(len(row_shape) - 1):
                    for column in range(0, width, CACHE_LINE):
                        row.shifted(panel * width)[column].prefetch()
            if tile.paired:
                sums = multiply_paired(*_stage(task, tile, depth_shape, number - first_tile), b[panel], tile, lookahead)
            else:
                sums = multiply(_rows(s, a, number, row_shape), b[panel], tile.vectors, s.unroll, lookahead)
            destinations = zip(*(_rows(s, view, number, row_shape) for view in out.arrays), strict=True)
            for views, totals in zip(destinations, sums, strict=True):
                _finish(out.holding(views), totals, panel * width, columns if s.ragged else None)


def _rows(s: _Schedule, view: View, number: Index, shape: Sequence[Index]) -> list[View]:
    """A tile's rows. At an edge it repeats rows, and so stores the same results twice."""
    height = s.tile.rows
    if not s.in_line:
        return [view[unravel(least(number * height + r, prod(shape) - 1), shape)] for r in range(height)]
    *line, place = unravel(number, (*shape[:-1], (shape[-1] + (height - 1)) // height))
    first = view[tuple(line)].shifted(least(place * height, shape[-1] - height))
    return [first[r] for r in range(height)]


def _stage(task: Task, tile: Tile, depth_shape: Sequence[Index], number: Index) -> tuple[View, View]:
    """Scratch memory for a tile's balanced rows, and for the notes on them."""
    depth = prod(depth_shape)
    assert isinstance(depth, int)
    stride = row_stride(depth + lane_count())
    start = task.scratch.advanced(number * (tile.rows * stride + NOTES * lane_count()), "float")
    rows = View(start, (tile.rows, depth), (stride, 1))
    return rows, View(rows[tile.rows].pointer, (NOTES, lane_count()), (lane_count(), 1))


def _gathered(rows: Sequence[View], staged: View) -> Sequence[View]:
    """The rows with their depth on one axis, which may take a copy."""
    *outer, run = rows[0].shape
    if not outer:
        return rows
    strides = [prod(rows[0].shape[axis + 1 :]) for axis in range(len(outer) + 1)]
    for at in grid(outer):
        for lanes in vectors(0, run):
            for r, row in enumerate(rows):  # what a whole vector spills over is overwritten by the next run
                replace(staged[r], shape=row.shape, strides=tuple(strides))[at].store(
                    Lanes(lanes.start), row[at].load(lanes)
                )
    return [staged[r] for r in range(len(rows))]


def _finish(out: Fusion[View], sums: Sequence[Vec], column: Index, columns: Index | None) -> None:
    out = out.shifted(column)
    for v, total in enumerate(sums):
        start = v * lane_count()
        out.finish(Lanes(start, None if columns is None else columns - column - start), total)
