"""The lines that Caffe logs as it trains. Users' scripts parse them."""

from collections.abc import Iterable
from time import perf_counter

from caffelite.log import logger
from caffelite.net import Net, scores
from caffelite.net.average_precision import Rankings
from caffelite.solvers.state import TrainingState

_STEPPING = {"multistep": "MultiStep", "plateau": "Plateau"}  # the policies whose steps are logged, and as what


class Display:
    """The lines of a displayed iteration, with the speed since the one before or since this was made."""

    def __init__(self, iteration: int) -> None:
        self._last = iteration, perf_counter()

    def show(self, solver: TrainingState, loss: float) -> None:
        (then, start), now = self._last, perf_counter()
        self._last = solver.iter, now
        speed = f"{(solver.iter - then) / (now - start):g} iter/s, {now - start:g}s/{solver.param.display} iters"
        logger.info(f"Iteration {solver.iter} ({speed}), loss = {loss:g}")
        outputs("Train", solver.net, scores.outputs(solver.net))


def outputs(phase: str, net: Net, values: scores.Scores) -> None:
    for index, line in enumerate(scores.describe(values, net.blob_loss_weights)):
        logger.info(f"    {phase} net output #{index}: {line}")


def classes(rankings: Iterable[Rankings]) -> None:
    for ranking in rankings:
        for label, precision in ranking.by_class().items():
            logger.info(f"class{label}: {precision:g}")


def rate_lines(solver: TrainingState, steps_down: int, *, displayed: bool) -> list[str]:
    """What to say of the rate of an update that is not yet counted."""
    lines = [f"Iteration {solver.iter}, lr = {solver.lr:g}"] if displayed else []
    if steps_down != solver.current_step and (policy := _STEPPING.get(solver.param.lr_policy)):
        lines.append(f"{policy} Status: Iteration {solver.iter}, step = {steps_down}")
    return lines


def update(lines: list[str], norm: float, limit: float) -> None:
    """Log the `rate_lines` of an update that is made, and whether its gradients were clipped to the `limit`."""
    for line in lines:
        logger.info(line)
    if 0 <= limit < norm:
        logger.info(
            f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) by scale factor {limit / norm:g}"
        )
