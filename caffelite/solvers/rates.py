"""Learning-rate policies."""

import math
from collections.abc import Callable

from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import SolverParameter

# The share of base_lr, from the definition, the iteration and the number of steps down so far.
_POLICIES: dict[str, Callable[[SolverParameter, int, int], float]] = {
    "fixed": lambda p, i, steps: 1,
    "step": lambda p, i, steps: p.gamma**steps,
    "multistep": lambda p, i, steps: p.gamma**steps,
    "exp": lambda p, i, steps: p.gamma**i,
    "inv": lambda p, i, steps: math.pow(1 + p.gamma * i, -p.power),
    "poly": lambda p, i, steps: math.pow(max(1 - i / p.max_iter, 0), p.power),
    "sigmoid": lambda p, i, steps: 1 / (1 + math.exp(min(-p.gamma * (i - p.stepsize), 700))),
}


def steps_down(param: SolverParameter, iteration: int, before: int) -> int:
    """How often the rate has dropped by this iteration, given how often it had by the one before."""
    if param.lr_policy == "step":
        if param.stepsize < 1:
            raise DefinitionError('lr_policy "step" needs a stepsize of at least 1')
        return iteration // param.stepsize
    if param.lr_policy == "multistep" and before < len(param.stepvalue):
        return before + (iteration >= param.stepvalue[before])
    return before


def rate(param: SolverParameter, iteration: int, steps: int) -> float:
    if param.lr_policy not in _POLICIES:
        raise DefinitionError(f'lr_policy must be one of {", ".join(_POLICIES)}, not "{param.lr_policy}"')
    try:
        return param.base_lr * _POLICIES[param.lr_policy](param, iteration, steps)
    except (ArithmeticError, ValueError):
        raise DefinitionError(
            f'lr_policy "{param.lr_policy}" gives no rate at iteration {iteration} '
            f"with gamma {param.gamma:g}, power {param.power:g} and max_iter {param.max_iter}"
        ) from None
