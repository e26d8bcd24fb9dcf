"""Training: the loop, update rules, rate policies and snapshots. Also scoring and timing a net."""

from caffelite.solvers.definition import load_definition
from caffelite.solvers.rules import SGDSolver
from caffelite.solvers.solver import Solver, get_solver

__all__ = ["SGDSolver", "Solver", "get_solver", "load_definition"]
