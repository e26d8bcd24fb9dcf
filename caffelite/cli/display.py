"""Progress bars and tables."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table

    from caffelite.solvers import Solver


def print_table(table: "Table") -> None:
    """Its cells are plain text, without markup."""
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # so that a file or a pipe gets each name on one line
    console.print(table)


def solve_with_bar(solver: "Solver") -> None:
    """`solver.solve()`, on a terminal with a bar below the log that shows the loss, the rate and the time left."""
    if solver.ranks.rank or not sys.stderr.isatty():
        return solver.solve()

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "Training", BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True, soft_wrap=True), refresh_per_second=4) as bar:
        task = bar.add_task("", total=solver.param.max_iter, completed=solver.iter)
        solver.after_iteration.append(
            lambda: bar.update(task, completed=solver.iter, description=f"loss {solver.loss:#.4g}  lr {solver.lr:.3g}")
        )
        return solver.solve()
