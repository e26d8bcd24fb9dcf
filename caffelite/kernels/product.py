"""Matrix products whose rows and depth are any strided axes.

That one kernel is InnerProduct and direct convolution, forward and backward: with a sliding-window view as the
left-hand side, rows are pixels and depth is taps and channels, or the other way round for the weights' gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.records import record
from caffelite.ir.sizes import below, ceil_div, hint, is_symbolic, same
from caffelite.jit import (
    Bool,
    Bundle,
    Index,
    Int,
    Launch,
    Task,
    View,
    either,
    least,
    loop,
    unravel,
    when,
)
from caffelite.kernels.cutting import Cut, Work, cut_for
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import CACHE_LINE, covering, streaming
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import Tile, fitted, multiply, tallest_tile, unrolling

_SCATTERED_ROWS = 1.05  # how much slower a tile is if each of its rows needs an address of its own
_LONGEST_PREFETCH = 128  # steps: enough for one prefetch in each, so deeper products can share a kernel


class _Prefetching(NamedTuple):
    """What is fetched while tiles multiply."""

    ahead: str
    """The next panel's "weights", or the next task's "rows"."""
    lines: int
    """How many cache lines of that in each step in depth."""
    epilogue_steps: int
    """Over how many steps the next tile of the epilogue's arrays is fetched, or 0 if they are in the core's caches."""


@record
class _Schedule(Bundle):
    tile: Tile
    cut: Cut
    batch_rank: int
    in_line: bool
    """Whether each tile lies along the last row axis, so that one address serves all of its rows."""
    unroll: int
    prefetching: _Prefetching
    ragged: bool
    """Whether the last panel has columns that do not exist."""
    packed: DType | None
    """The narrow type of which each float of the panels holds several, for a dot-product instruction."""


def product_work(batches: int, rows: int, depth: int, run: int, columns: int, tile: Tile, machine: Machine) -> Work:
    """`run` is the length of the innermost depth axis."""
    depth, run = hint(depth), hint(run)
    held = tile.rows * min(depth, max(2 * run, depth // 4))
    tiles, panels = ceil_div(rows, tile.rows), ceil_div(columns, tile.width)
    return Work(batches, tiles, panels, 0.0, tile.cycles(depth, machine), max(held, 1), depth * tile.width)


def product(a: Region, panels: Region, out: Fusion[Region], batch_rank: int, machine: Machine) -> Launch:
    """out[batch, rows, column] = the sum over depth of a[batch, rows, depth] * b[batch, depth, column].

    Each of batch, rows and depth is any number of axes. `panels` is b, packed as (batch, panel, depth, width). If it
    is narrow, a last axis holds a float's worth of neighbours in depth, and `a` has only the first of each such group.
    """
    depth_axis = len(out.results[0].shape) - 1
    (a,) = coalesced([a], depth_axis, len(a.shape))
    depth_shape = a.shape[depth_axis:]
    a, *arrays = coalesced([a, *out.arrays], batch_rank, depth_axis)
    *outer, length, _ = arrays[0].shape[batch_rank:]
    depth, tallest = prod(depth_shape), tallest_tile(panels.shape[3] // machine.lanes, machine)
    launch = partial(_launch, a, panels.split(2, depth_shape), out.holding(arrays), batch_rank, machine)

    # Tiles either take the rows as they come or stay in line, which is quicker but repeats some rows.
    flat = fitted(tallest, prod(outer) * length, depth, machine, prod(panels.shape[:2]))
    lined = fitted(tallest, length, depth, machine) if outer else flat
    flat_tiles, lined_tiles = ceil_div(prod(outer) * length, flat.rows), prod(outer) * ceil_div(length, lined.rows)
    finding = machine.costs.finding_a_row * flat.rows * (len(outer) + 1)
    flat_cycles = round(flat.cycles(depth, machine) * _SCATTERED_ROWS + finding)
    pays = below(lined_tiles * round(lined.cycles(depth, machine)), flat_tiles * flat_cycles + 1) if outer else 1
    in_line = below(lined.rows, length + 1) * pays
    return either(in_line, partial(launch, lined, lined_tiles, True), partial(launch, flat, flat_tiles, False))


def _launch(
    a: Region, b: Region, out: Fusion[Region], batch_rank: int, machine: Machine, tile: Tile, tiles: int, in_line: bool
) -> Launch:
    *_, columns = shape = out.results[0].shape
    line_axis, depth_shape = len(shape) - 2, a.shape[len(shape) - 1 :]
    depth, run, packed = prod(depth_shape), depth_shape[-1], None if b.dtype == FLOAT else b.dtype
    if packed:
        group = b.shape[-1]
        b = Region(b.buffer, b.offset // group, b.shape[:-1], tuple(stride // group for stride in b.strides[:-1]))
    cut = cut_for(product_work(b.shape[0], tiles * tile.rows, depth, run, columns, tile, machine), machine)
    per_float = machine.target.dtype.itemsize // machine.target.stored(out.results[0].dtype).itemsize
    traffic = hint(a.size) * hint(run) // hint(depth) + hint(prod(shape)) // per_float
    prefetching = _prefetching(tile, cut, hint(depth), hint(b.size), traffic, in_line and same(run, depth), machine)
    ragged = not same(columns % tile.width, 0)
    schedule = _Schedule(tile, cut, batch_rank, in_line, unrolling(run), prefetching, ragged, packed)

    strides = {axis: a.strides[axis] for axis, fixed in ((line_axis, in_line), (-1, packed)) if fixed}
    left = a.view().fixing(sizes={-1: run} if same(run, schedule.unroll) else {}, strides=strides)
    arguments = schedule, left, b.view().fixing(strides={-2: tile.width}), out.each(Region.view)
    return Launch(_product, cut.tasks, arguments)


def _prefetching(
    tile: Tile, cut: Cut, depth: int, weights: int, traffic: int, rows_stream: bool, machine: Machine
) -> _Prefetching:
    """`weights` and the `traffic` of rows and results are in floats. If `rows_stream`, each row follows the last."""
    from_afar = traffic > 4 * machine.caches.room
    epilogue_steps = min(depth, _LONGEST_PREFETCH) if from_afar else 0
    if from_afar and rows_stream and hint(cut.blocks) > 4 * machine.threads:  # the next task is likely this thread's
        return _Prefetching("rows", 1, epilogue_steps)
    if weights <= machine.caches.room // 4:  # they stay in the cache
        return _Prefetching("weights", 0, epilogue_steps)
    if is_symbolic(cut.height):
        return _Prefetching("weights", ceil_div(tile.vectors, 2), epilogue_steps)
    height = hint(cut.height)  # a single tile streams its panel, which the hardware sees coming
    return _Prefetching("weights", ceil_div(tile.width, CACHE_LINE * height) if height > 1 else 0, epilogue_steps)


def _product(task: Task, s: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    tile, width, (ahead, lines, epilogue_steps) = s.tile, s.tile.width, s.prefetching
    batch, (first_panel, end_panel), (first_tile, end_tile) = s.cut.share(task)
    at = unravel(batch, a.shape[: s.batch_rank])
    a, b, out = a[at], b[batch], out[at]
    *row_shape, columns = out.results[0].shape
    streams = [view for view in out.arrays if view.varies_along(len(row_shape) - 1)]

    if ahead == "rows":
        next_rows, panels = _rows(s, a, end_tile, row_shape)[0], end_panel - first_panel
        lookahead = streaming(next_rows, (panels + (tile.rows - 1)) // panels, lines)
    for panel in loop(first_panel, end_panel):
        if ahead == "weights":
            lookahead = streaming(b[(Int.of(panel) + 1) % s.cut.panels], width // (end_tile - first_tile), lines)
        for number in loop(first_tile, end_tile):
            lookaheads = [lookahead]
            if epilogue_steps:
                coming = [_block(s, view, number + 1, row_shape).shifted(0, panel * width) for view in streams]
                lookaheads.append(covering(coming, tile.rows, width, epilogue_steps))
            sums = multiply(_rows(s, a, number, row_shape), b[panel], tile.vectors, s.unroll, lookaheads, s.packed)
            destinations = zip(*(_rows(s, view, number, row_shape) for view in out.arrays), strict=True)
            for row, (views, totals) in enumerate(zip(destinations, sums, strict=True)):
                with when(not out.in_place or _is_new(s, Int.of(number), row, row_shape)):
                    out.holding(views).finish_run(panel * width, totals, columns if s.ragged else None)


def _rows(s: _Schedule, view: View, number: Index, shape: Sequence[Index]) -> list[View]:
    """A tile's rows. At an edge it repeats rows, and so stores the same results twice."""
    height = s.tile.rows
    if not s.in_line:
        return [view[unravel(least(number * height + r, prod(shape) - 1), shape)] for r in range(height)]
    *line, place = unravel(number, (*shape[:-1], (shape[-1] + (height - 1)) // height))
    first = view[tuple(line)].shifted(least(place * height, shape[-1] - height))
    return [first[r] for r in range(height)]


def _is_new(s: _Schedule, number: Int, row: int, shape: Sequence[Index]) -> Bool:
    """Whether this row of a tile is not one of those that `_rows` repeats."""
    height = s.tile.rows
    if not s.in_line:
        return number * height + row < prod(shape)
    place = number % ((shape[-1] + (height - 1)) // height)
    return place * height + (height - 1 - row) < shape[-1]


def _block(s: _Schedule, view: View, number: Index, shape: Sequence[Index]) -> View:
    """A tile's rows as if they were evenly spaced, which is near enough for prefetching."""
    return replace(_rows(s, view, number, shape)[0], shape=view.shape[-2:], strides=view.strides[-2:])
