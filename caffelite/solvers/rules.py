"""The update rules. Each takes the gradient, the rate and its histories, and gives the step and the new histories."""

import math

from caffelite.engine import Tensor, current_graph, sqrt
from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.solver import Solver


class SGDSolver(Solver, type="SGD"):
    """Stochastic gradient descent with momentum. As in Caffe, the rate is inside the history."""

    def rule(self, gradient: Tensor, rate: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        if self.param.warmup_iter:
            velocity *= current_graph().read(self._update.momentum_correction)
        velocity = self.param.momentum * velocity + rate * gradient
        return velocity, velocity


class NesterovSolver(Solver, type="Nesterov"):
    """SGD that takes back the last look ahead along the velocity, and makes a new one."""

    def rule(self, gradient: Tensor, rate: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        momentum = self.param.momentum
        velocity = momentum * before + rate * gradient
        return (1 + momentum) * velocity - momentum * before, velocity


class AdaGradSolver(Solver, type="AdaGrad"):
    """Divides each gradient by the root of the sum of its squares so far."""

    def check(self) -> None:
        if self.param.momentum:
            raise DefinitionError(f"momentum cannot be used with {self.type}, but it is {self.param.momentum:g}")

    def rule(self, gradient: Tensor, rate: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        squares = self.accumulate(squares, gradient * gradient)
        return rate * gradient / (sqrt(squares) + self.param.delta), squares

    def accumulate(self, squares: Tensor, square: Tensor) -> Tensor:
        return squares + square


class RMSPropSolver(AdaGradSolver, type="RMSProp"):
    """AdaGrad with a moving average in place of the sum."""

    def check(self) -> None:
        super().check()
        _check_decays(self.param, "rms_decay")

    def accumulate(self, squares: Tensor, square: Tensor) -> Tensor:
        return _average(squares, square, self.param.rms_decay)


class AdaDeltaSolver(Solver, type="AdaDelta"):
    """Scales each gradient by the root mean square of its steps over that of itself. `momentum` is their decay."""

    histories = 2

    def rule(self, gradient: Tensor, rate: Tensor, squares: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay, delta = self.param.momentum, self.param.delta
        squares = _average(squares, gradient * gradient, decay)
        step = gradient * sqrt((steps + delta) / (squares + delta))
        return rate * step, squares, _average(steps, step * step, decay)


class AdamSolver(Solver, type="Adam"):
    """The moving mean of each gradient over its root mean square. As in Caffe, `delta` joins the uncorrected root."""

    histories = 2

    def check(self) -> None:
        _check_decays(self.param, "momentum", "momentum2")

    def rule(self, gradient: Tensor, rate: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = _average(mean, gradient, self.param.momentum)
        squares = _average(squares, gradient * gradient, self.param.momentum2)
        return rate * mean / (sqrt(squares) + self.param.delta), mean, squares

    def rule_rate(self) -> float:
        t = self.iter + 1
        return self.lr * math.sqrt(1 - self.param.momentum2**t) / (1 - self.param.momentum**t)


def _average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return decay * old + (1 - decay) * new


def _check_decays(param: SolverParameter, *fields: str) -> None:
    for field in fields:
        if not 0 <= getattr(param, field) < 1:
            raise DefinitionError(f"{field} must be at least 0 and less than 1, not {getattr(param, field):g}")
