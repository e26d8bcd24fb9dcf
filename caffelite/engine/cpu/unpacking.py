"""Getting weights back from their packed form, by undoing its ops from last to first."""

from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.plan import Plan, Workspace
from caffelite.engine.cpu.primitives import Copy
from caffelite.engine.memory import Memory, Value
from caffelite.ir.ops.assembly import Assemble, Slice
from caffelite.ir.ops.leaves import Source
from caffelite.ir.ops.views import Reshape, Transpose
from caffelite.ir.tensor import Tensor, plain
from caffelite.kernels.machine import Machine


def packed_source(x: Tensor) -> Tensor | None:
    """The source in Caffe's order of which x holds every element, only moved and padded, if there is one."""
    while isinstance(x.op, Copy | Reshape | Transpose | Assemble):
        x = x.inputs[0]
    return x if isinstance(x.op, Source) and x.order == plain(x.ndim) else None


def unpacked(x: Tensor, packed: Value, machine: Machine) -> Memory:
    """The memory of the `packed_source` of x, from the value of x."""
    node = weights = x
    while node.inputs:
        weights, node = _undone(node, weights), node.inputs[0]
    plan = Plan([(weights, node.order)], [x], machine, Launches(shared=False))
    (value,) = plan.run([packed.memory.address], (), Workspace(), together=True)
    return value.memory


def _undone(node: Tensor, x: Tensor) -> Tensor:
    """The node's first input, from an x that equals the node."""
    match node.op:
        case Reshape():
            return x.reshape(*node.inputs[0].shape)
        case Transpose(axes):
            return x.transpose(*map(axes.index, range(x.ndim)))
        case Assemble(places=[place, *_]):
            return Slice(place)(x)
    return x
