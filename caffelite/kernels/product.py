"""Matrix products whose rows and depth are any strided axes.

That one kernel is InnerProduct and direct convolution, forward and backward: with a sliding-window view as the
left-hand side, rows are pixels and depth is taps and channels, or the other way round for the weights' gradient.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from caffelite.jit import (
    Bundle,
    Int,
    Lanes,
    Launch,
    Runtime,
    Target,
    Task,
    View,
    lane_count,
    least,
    loop,
    team,
    unravel,
)
from caffelite.kernels.blocks import TASKS_PER_THREAD, ceil_div
from caffelite.kernels.formula import Fusion
from caffelite.kernels.region import Region, coalesced
from caffelite.kernels.tile import Lookahead, Tile, choose_tile, multiply, unrolling

_SMALLEST_TASK = 2500  # cycles
_ROWS_IN_CACHE = 64 * 1024  # floats of the left-hand side that a task returns to for each panel


@dataclass(frozen=True)
class _Schedule(Bundle):
    tile: Tile
    unroll: int
    batch_rank: int
    ragged: bool
    """Whether the last panel has columns that do not exist."""
    row_blocks: int
    panel_blocks: int
    panels_outermost: int
    """Whether neighbouring tasks, which go to one thread, share their panels instead of their rows."""


def product(a: Region, panels: Region, out: Fusion[Region], batch_rank: int, target: Target) -> Launch:
    """out[batch, rows, column] = the sum over depth of a[batch, rows, depth] * b[batch, depth, column].

    Each of batch, rows and depth is any number of axes. `panels` is b, packed as (batch, panel, depth, width).
    """
    depth_axis = len(out.results[0].shape) - 1
    (a,) = coalesced([a], depth_axis, len(a.shape))
    depth_shape = a.shape[depth_axis:]
    a, *arrays = coalesced([a, *out.arrays], batch_rank, depth_axis)
    batches, count, depth, width = panels.shape
    rows, columns = prod(arrays[0].shape[batch_rank:-1]), arrays[0].shape[-1]

    tile = choose_tile(rows, width, target)
    tiles, threads = ceil_div(rows, tile.rows), team().size
    cycles = batches * count * tiles * (depth + 8) * tile.cycles
    wanted = ceil_div(int(min(cycles // _SMALLEST_TASK, threads * TASKS_PER_THREAD)) or 1, batches)
    panels_outermost = columns > rows and count > 1
    row_blocks = min(tiles, ceil_div(rows * min(depth, 2 * depth_shape[-1]), _ROWS_IN_CACHE) or 1)
    if panels_outermost:
        panel_blocks = min(count, ceil_div(wanted, row_blocks))
        row_blocks = max(row_blocks, min(tiles, _evening(batches * panel_blocks, threads, wanted)))
    else:
        row_blocks = min(tiles, max(row_blocks, wanted))
        row_blocks = min(tiles, row_blocks * _evening(batches * row_blocks, threads, wanted))
        panel_blocks = min(count, ceil_div(wanted, row_blocks))

    numbers = map(Runtime, (row_blocks, panel_blocks, panels_outermost))
    schedule = _Schedule(tile, unrolling(depth_shape[-1]), batch_rank, columns % width != 0, *numbers)
    left, right = a.view(), panels.split(2, depth_shape).view()
    if depth_shape[-1] == schedule.unroll:
        left = replace(left, shape=(*left.shape[:-1], schedule.unroll))
    right = replace(right, strides=(*right.strides[:-2], width, 1))
    arguments = schedule, left, right, out.holding(arrays).each(Region.view)
    return Launch(_product, batches * row_blocks * panel_blocks, arguments)


def _evening(tasks: int, threads: int, wanted: int) -> int:
    """A factor by which to cut a few large tasks further, so that threads get equal shares."""
    return threads if wanted > 1 and tasks % threads and tasks < threads * TASKS_PER_THREAD else 1


def _product(task: Task, schedule: _Schedule, a: View, b: View, out: Fusion[View]) -> None:
    tile, width = schedule.tile, schedule.tile.vectors * lane_count()
    batch, number = unravel(task.number, (b.shape[0], schedule.row_blocks * schedule.panel_blocks))
    by_panel = Int.of(schedule.panels_outermost) > 0
    major, minor = map(
        Int.of, unravel(number, (0, by_panel.select(*map(Int.of, (schedule.row_blocks, schedule.panel_blocks)))))
    )
    row_block, panel_block = by_panel.select(minor, major), by_panel.select(major, minor)

    at = unravel(batch, a.shape[: schedule.batch_rank])
    a, b, out = a[at], b[batch], out[at]
    *row_shape, columns = out.results[0].shape
    rows, panels = prod(row_shape), b.shape[0]
    tiles = (rows + (tile.rows - 1)) // tile.rows
    first_tile, end_tile = (tiles * block // schedule.row_blocks for block in (row_block, row_block + 1))

    for panel in loop(*(panels * block // schedule.panel_blocks for block in (panel_block, panel_block + 1))):
        lookahead = Lookahead(b[(Int.of(panel) + 1) % panels], end_tile - first_tile, width)
        for number in loop(first_tile, end_tile):
            # Rows past the end repeat the last one, and store what it stores.
            places = [unravel(least(number * tile.rows + r, rows - 1), row_shape) for r in range(tile.rows)]
            sums = multiply([a[place] for place in places], b[panel], tile.vectors, schedule.unroll, lookahead)
            for place, row in zip(places, sums, strict=True):
                destination = out[place].each(lambda view: view.shifted(panel * width))  # noqa: B023
                for v, total in enumerate(row):
                    start = v * lane_count()
                    destination.finish(
                        Lanes(start, columns - panel * width - start if schedule.ragged else None), total
                    )
