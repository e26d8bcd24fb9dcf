"""The GPU back end. A graph is lowered to ops that PyTorch has tensor operations for, which then run one by one."""

from caffelite.engine.gpu.program import Program

__all__ = ["Program"]
