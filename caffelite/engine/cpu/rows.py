"""Gather and ScatterAdd as kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from caffelite.engine.cpu.primitives import Kernel
from caffelite.engine.ops.leaves import full
from caffelite.engine.ops.rows import Gather, ScatterAdd
from caffelite.engine.tensor import Shape, Tensor
from caffelite.jit import Launch, Target
from caffelite.kernels.formula import Fusion
from caffelite.kernels.region import Region
from caffelite.kernels.rows import gather, scatter_add


@dataclass(frozen=True)
class Indexed(Kernel):
    op: Gather | ScatterAdd

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.op.result_shape(*inputs)

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], target: Target) -> Launch:
        x, indices = inputs
        return (gather if isinstance(self.op, Gather) else scatter_add)(x, indices, out, target)

    def describe(self, y: Tensor) -> tuple[str, int]:
        return "gather" if isinstance(self.op, Gather) else "scatter", 0


def indexed(op: Gather | ScatterAdd, x: Tensor, indices: Tensor) -> Tensor:
    """A table without rows has none to clamp an index to."""
    return Indexed(op)(x, indices) if x.count else full(op.result_shape(x, indices), 0)
