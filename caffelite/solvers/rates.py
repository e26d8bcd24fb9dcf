"""Learning-rate policies, and the warm-up that may come before them."""

import math
from collections.abc import Callable

from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import SolverParameter

# The share of base_lr, from the definition, the iteration and the number of steps down so far.
_POLICIES: dict[str, Callable[[SolverParameter, int, int], float]] = {
    "fixed": lambda p, i, steps: 1,
    "step": lambda p, i, steps: p.gamma**steps,
    "multistep": lambda p, i, steps: p.gamma**steps,
    "plateau": lambda p, i, steps: p.gamma**steps,
    "exp": lambda p, i, steps: p.gamma**i,
    "inv": lambda p, i, steps: math.pow(1 + p.gamma * i, -p.power),
    "poly": lambda p, i, steps: math.pow(max(1 - i / p.max_iter, 0), p.power),
    "cosine": lambda p, i, steps: (1 + math.cos(math.pi * _progress_after_warm_up(p, i))) / 2,
    "sigmoid": lambda p, i, steps: 1 / (1 + math.exp(min(-p.gamma * (i - p.stepsize), 700))),
}
_ENDING_AT_MIN_LR = "poly", "cosine"


def check(param: SolverParameter) -> None:
    for field in "warmup_iter", "warmup_start_lr", "rampup_interval", "rampup_lr", "min_lr":
        if not 0 <= getattr(param, field) < math.inf:
            raise DefinitionError(f"{field} must be finite and at least 0, not {getattr(param, field):g}")
    if param.warmup_iter and param.rampup_interval:
        raise DefinitionError("give warmup_iter or rampup_interval, but not both")
    if param.lr_policy == "plateau" and min(param.plateau_winsize, default=0) < 1:
        raise DefinitionError('lr_policy "plateau" needs a plateau_winsize of at least 1 for each drop of the rate')


def steps_down(param: SolverParameter, iteration: int, before: int, last_event: int) -> int:
    """How often the rate has dropped by this iteration, given how often it had by the one before.

    `last_event` is the iteration at which the present plateau began.
    """
    if param.lr_policy == "step":
        if param.stepsize < 1:
            raise DefinitionError('lr_policy "step" needs a stepsize of at least 1')
        return iteration // param.stepsize
    if param.lr_policy == "multistep" and before < len(param.stepvalue):
        return before + (iteration >= param.stepvalue[before])
    if param.lr_policy == "plateau" and before < len(param.plateau_winsize):
        start = max(last_event, _warm_up_length(param))
        return before + (iteration >= start + param.plateau_winsize[before])
    return before


def rate(param: SolverParameter, iteration: int, steps: int) -> float:
    if param.lr_policy not in _POLICIES:
        raise DefinitionError(f'lr_policy must be one of {", ".join(_POLICIES)}, not "{param.lr_policy}"')
    if iteration < param.warmup_iter:
        value = _between(param.warmup_start_lr, param.base_lr, iteration / param.warmup_iter)
    elif iteration < param.rampup_interval:
        value = _between(param.rampup_lr, param.base_lr, (iteration / param.rampup_interval) ** 2)
    else:
        end = param.min_lr if param.lr_policy in _ENDING_AT_MIN_LR else 0
        value = _between(end, param.base_lr, _share(param, iteration, steps))
    return max(value, param.min_lr) if param.min_lr else value


def momentum_correction(param: SolverParameter, iteration: int) -> float:
    """SGD's velocity has the rate in it, so during `warmup_iter` it grows as the rate does (Goyal et al., 2017)."""
    if 0 < iteration < param.warmup_iter and (before := rate(param, iteration - 1, 0)):
        return rate(param, iteration, 0) / before
    return 1


def _share(param: SolverParameter, iteration: int, steps: int) -> float:
    try:
        return _POLICIES[param.lr_policy](param, iteration, steps)
    except (ArithmeticError, ValueError):
        raise DefinitionError(
            f'lr_policy "{param.lr_policy}" gives no rate at iteration {iteration} '
            f"with gamma {param.gamma:g}, power {param.power:g} and max_iter {param.max_iter}"
        ) from None


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _warm_up_length(param: SolverParameter) -> int:
    return param.warmup_iter or param.rampup_interval


def _progress_after_warm_up(param: SolverParameter, iteration: int) -> float:
    """From 0 at the end of the warm-up to 1 at `max_iter` and beyond."""
    if not param.max_iter:
        raise ValueError
    start = _warm_up_length(param)
    return 1 if iteration >= param.max_iter else (iteration - start) / (param.max_iter - start)
