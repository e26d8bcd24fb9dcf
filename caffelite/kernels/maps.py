"""A formula applied to every element, and copies from one layout to another."""

from itertools import count

from caffelite.ir.dtypes import FLOAT
from caffelite.ir.sizes import hint, same
from caffelite.jit import (
    Index,
    Lanes,
    Launch,
    Task,
    Vec,
    View,
    lane_count,
    least,
    sweep,
    transposed,
    vectors,
    when,
)
from caffelite.jit.views import fence
from caffelite.kernels.blocks import Blocks
from caffelite.kernels.formula import Formula, Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region, coalesced

_STREAMS_FROM = 1.5
"""Times the last cache. Up to there it still holds so much of a map's arrays that ordinary stores are quicker."""


def apply(fusion: Fusion[Region], machine: Machine) -> Launch:
    """Walk the elements in the order of the first result."""
    order = fusion.results[0].order
    fusion = fusion.holding(coalesced([region.transposed(order) for region in fusion.arrays], 0, len(order)))
    effort = (2 * len(fusion.arrays) + len(fusion.formula.instructions) + 2) // 4
    views = fusion.each(lambda region: region.loose_view(3))
    blocks = Blocks.of(_three_axes(fusion.results[0]), machine, effort=effort, granules=[machine.lanes])
    return Launch(_apply_streaming if _outgrows_caches(fusion, machine) else _apply, blocks.tasks, (blocks, views))


def _outgrows_caches(fusion: Fusion[Region], machine: Machine) -> bool:
    """Whether there is one result, of contiguous floats, that will have left the last cache before it is read."""
    y, *others = fusion.results
    floats = sum(hint(x.size) for x in fusion.arrays if not any(same(stride, 0) for stride in x.strides))
    return floats > _STREAMS_FROM * machine.caches.l3 and not others and y.dtype == FLOAT and same(y.strides[-1], 1)


def _three_axes(region: Region) -> tuple[int, ...]:
    """The shape of `loose_view(3)`."""
    return (1,) * (3 - len(region.shape)) + region.shape


def _apply(task: Task, blocks: Blocks, fusion: Fusion[View]) -> None:
    *outer, inner = blocks.spans(task)
    for at in sweep(outer):
        row = fusion[at]
        for lanes in vectors(*inner):
            row.finish(lanes)


def _apply_streaming(task: Task, blocks: Blocks, fusion: Fusion[View]) -> None:
    """A store past the caches saves reading the line that it overwrites."""
    *outer, inner = blocks.spans(task)
    for at in sweep(outer):
        row = fusion[at]
        (y,) = row.results
        streams = y.is_aligned
        for x in row.operands:
            streams &= ~x.address.equals(y.address)  # in place, the line has been read anyway
        for lanes in vectors(*inner):  # a task starts at a whole number of vectors
            (value,) = row.evaluate(lanes)
            with when(lanes.count is not None or ~streams):
                y.store(lanes, value)
            with when(lanes.count is None and streams):
                y.stream(lanes, value)
    fence()


def copy(source: Region, destination: Region, machine: Machine) -> Launch:
    order = destination.order
    x, y = coalesced([source.transposed(order), destination.transposed(order)], 0, len(order))
    contiguous = [axis for axis, stride in enumerate(x.strides) if same(stride, 1)]
    along = len(x.shape) - 1  # the axis on which y may be contiguous
    if not contiguous or along in contiguous or same(x.strides[along], 0) or not same(y.strides[along], 1):
        return apply(Fusion(Formula(), (x,), (y,)), machine)
    across = contiguous[0]
    others = [axis for axis in range(along) if axis != across]
    x, y = x.transposed([*others, along, across]), y.transposed([*others, across, along])
    blocks = Blocks.of(_three_axes(y), machine, effort=3, granules=[machine.lanes] * 2)
    for planes in 2, 4:
        if same(y.shape[-1], planes) and same(y.strides[-2], planes):
            return Launch(_interleave, blocks.tasks, (blocks, planes, x.loose_view(3), y.loose_view(3)))
    return Launch(_transpose, blocks.tasks, (blocks, x.loose_view(3), y.loose_view(3)))


def _transpose(task: Task, blocks: Blocks, x: View, y: View) -> None:
    """y[..., i, j] = x[..., j, i], a square of registers at a time."""
    *outer, rows, columns = blocks.spans(task)
    for at in sweep(outer):
        for i in vectors(*rows):
            for j in vectors(*columns):
                square = [x[at][j.start + _clamped(lane, j)].load(i) for lane in range(lane_count())]
                _store_rows(y[at].shifted(i.start), i, j, transposed(square))


def _interleave(task: Task, blocks: Blocks, planes: int, x: View, y: View) -> None:
    """As `_transpose`, where a few planes become pixels without a gap, so that a vector holds several pixels."""
    *outer, pixels, _ = blocks.spans(task)
    for at in sweep(outer):
        for i in vectors(*pixels):
            run = View(y[at][i.start].pointer, (planes * lane_count(),), (1,), y.dtype)
            values = transposed([x[at][plane].load(i) for plane in range(planes)])
            for n, value in zip(count(0, lane_count()), values):
                run.store(Lanes(n, None if i.count is None else planes * i.count - n), value)


def _clamped(lane: int, lanes: Lanes) -> Index:
    return lane if lanes.count is None else least(lane, lanes.count - 1)


def _store_rows(y: View, rows: Lanes, columns: Lanes, values: list[Vec]) -> None:
    for row, value in enumerate(values):
        with when(rows.count is None or row < rows.count):
            y[row].store(columns, value)
