"""Training: the loop, update rules, rate policies and snapshots."""

from caffelite.solvers.definition import load_definition
from caffelite.solvers.parallel import NCCL
from caffelite.solvers.rules import AdaDeltaSolver, AdaGradSolver, AdamSolver, NesterovSolver, RMSPropSolver, SGDSolver
from caffelite.solvers.solver import Solver, get_solver

__all__ = [
    "NCCL", "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver", "Solver",
    "get_solver", "load_definition",
]  # fmt: skip
