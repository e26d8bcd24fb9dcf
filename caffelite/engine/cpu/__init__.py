"""The CPU back end. A graph is lowered to ops that kernels exist for, fused into steps, given memory, and linked."""

from caffelite.engine.cpu.plan import Workspace
from caffelite.engine.cpu.planning import Planning
from caffelite.engine.cpu.program import Program

__all__ = ["Planning", "Program", "Workspace"]
