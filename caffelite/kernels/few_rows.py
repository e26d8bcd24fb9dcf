"""A product of very few rows, which skips their zeros.

Such a product does nothing but stream its weights from memory. After a ReLU half or more of a row is zero, and the
weights that those elements would meet need not be read. For finite weights the result is the same.
"""

from caffelite.ir.dtypes import FLOAT
from caffelite.ir.sizes import ceil_div
from caffelite.jit import Index, Int, Launch, Task, Var, Vec, View, Words, fma, least, loop, runtime, vectors
from caffelite.kernels.formula import Fusion
from caffelite.kernels.lookahead import CACHE_LINE
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region

MOST_ROWS = 4
_WIDEST = 2048  # bytes: memory delivers scattered pieces much shorter than this at half its speed


def panel_width(columns: int, size: int, machine: Machine) -> int:
    """For weights of `size` bytes. A panel is a task, and every thread gets as many."""
    panels = ceil_div(columns * size, _WIDEST * machine.threads) * machine.threads
    return ceil_div(columns, panels * CACHE_LINE) * CACHE_LINE


def few_row_product(rows: int, a: Region, panels: Region, out: Fusion[Region], machine: Machine) -> Launch:
    """out[row, column] = the sum over depth of a[row, depth] * b[depth, column], with b as (panel, depth, width)."""
    count, depth, width = panels.shape
    unroll = min(8, (machine.registers - 4) // rows)
    arguments = rows, unroll, a.view(), panels.view(), out.each(Region.view), runtime(width)
    return Launch(_few_row_product, count, arguments, scratch=rows * width + 2 * (depth + 1))


def _few_row_product(task: Task, rows: int, unroll: int, a: View, b: View, out: Fusion[View], width: Int) -> None:
    """The sums stay in the first cache, while `unroll` rows of weights stream in at once."""
    sums, panel = View(task.scratch, (rows, width), (width, 1)), b[task.number]
    steps, count = Words(sums[rows].pointer), Var(Int.of(0))
    for d in loop(a.shape[1]):
        first, *others = (abs(a[r, d].splat()) for r in range(rows))
        steps[count.value] = d
        count.value += sum(others, first).differs(0.0).any().select(Int.of(1), Int.of(0))
    for r in range(rows):
        for lanes in vectors(0, width, whole=True):
            sums[r].store(lanes, Vec.of(0.0))

    def take(start: Index, stop: Index, together: int) -> None:
        for number in loop(start, stop, together):
            depths = [steps[number + n] for n in range(together)]
            elements = [[a[r, d].splat() for d in depths] for r in range(rows)]
            coming = [panel[steps[least(number + together + n, count.value - 1)]] for n in range(together)]
            for lanes in vectors(0, width, whole=True):
                if b.dtype != FLOAT:  # narrow loads are too many to a line for the core to run far ahead
                    for later in coming:
                        later[lanes.start].prefetch(nearest=True)
                weights = [panel[d].load(lanes) for d in depths]
                for r in range(rows):
                    total = sums[r].load(lanes)
                    for x, w in zip(elements[r], weights, strict=True):
                        total = fma(x, w, total)
                    sums[r].store(lanes, total)

    whole = count.value - count.value % unroll
    take(0, whole, unroll)
    take(whole, count.value, 1)
    column = task.number * width
    for row in loop(rows):
        for lanes in vectors(0, least(width, out.results[0].shape[1] - column)):
            out[row].shifted(column).finish(lanes, sums[row].load(lanes))
