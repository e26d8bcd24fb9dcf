"""The update rules."""

from caffelite.engine import Tensor
from caffelite.solvers.solver import Solver


class SGDSolver(Solver, type="SGD"):
    """Stochastic gradient descent with momentum. As in Caffe, the rate is inside the history."""

    def rule(self, gradient: Tensor, rate: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        velocity = self.param.momentum * velocity + rate * gradient
        return velocity, velocity
