"""The progress bar of a solver."""

import sys

from caffelite.solvers import Solver


def solve(solver: Solver) -> None:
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
