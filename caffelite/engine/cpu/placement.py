"""Giving each tensor of a fused graph its place in memory, and each group its launch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from caffelite.engine.cpu.fusion import Group, fuse
from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.primitives import Copy, Kernel
from caffelite.ir.ops.assembly import Assemble, Ranges, Slice, Slide
from caffelite.ir.ops.callbacks import Callback
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.ops.views import Broadcast, Transpose, ViewOp
from caffelite.ir.sizes import hint, same
from caffelite.ir.tensor import Order, Tensor, long_axes, plain
from caffelite.jit import Address, Launch, Task
from caffelite.kernels import maps, reductions
from caffelite.kernels.formula import Formula, Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.region import Region

IN_PYTHON = "NumPy"
"""The algorithm of a Callback's step."""


@dataclass(eq=False)
class Buffer:
    size: int
    """In bytes."""

    @staticmethod
    def holding(tensor: Tensor, machine: Machine) -> "Buffer":
        return Buffer(tensor.count * machine.target.stored(tensor.dtype).itemsize)


class Step(NamedTuple):
    launch: Launch
    algorithm: str
    multiply_adds: int
    computes: Sequence[Tensor]
    may_overwrite: Sequence[tuple[Any, Any]] = ()
    """Pairs of buffers, a result's and an operand's, that could be the same memory."""

    def __str__(self) -> str:
        fused = "".join(f" + {x.op.function}" for x in self.computes if isinstance(x.op, Pointwise))
        tasks = sum(hint(variant.tasks) for variant in self.launch.variants)
        return f"{self.algorithm}{fused} -> {self.computes[-1].shape} in {tasks} task(s)"


class Placement:
    """The steps that compute each result into a buffer of its own, dense in the order that comes with it."""

    def __init__(
        self,
        results: Sequence[tuple[Tensor, Order]],
        given: Mapping[Tensor, Buffer],
        machine: Machine,
        launches: Launches,
        expendable: Collection[Tensor] = (),
    ) -> None:
        self.steps: list[Step] = []
        self.outputs: list[Buffer] = []
        self._machine, self._launches, self._expendable = machine, launches, expendable
        self._regions = {x: Region.dense(buffer, x.shape, x.order, x.dtype) for x, buffer in given.items()}
        self._taken = set(given.values())

        sequence = fuse([tensor for tensor, _ in results], given, expendable)
        self._reserve(sequence)
        for item in sequence:
            if isinstance(item, Group):
                self._run(item)
            else:
                self._move(item)
        for tensor, order in results:
            self.outputs.append(self._output(tensor, order))

    def _reserve(self, sequence: Sequence[Group | Tensor]) -> None:
        """Have the parts of an assembled tensor computed right where they belong, so that nothing is left to copy."""
        stored = {member for item in sequence if isinstance(item, Group) for member in item.members}
        for node in reversed(sequence):
            if isinstance(node, Tensor) and isinstance(node.op, Assemble):
                whole = self._region(node)
                for part, place in zip(node.inputs, node.op.places, strict=True):
                    homeless = (part in stored or isinstance(part.op, Assemble)) and part not in self._regions
                    if homeless and part.dtype == node.dtype and _keeps_vectors(part, whole, place):
                        self._regions[part] = whole.sliced(place)

    def _fresh(self, tensor: Tensor) -> Region:
        return Region.dense(Buffer.holding(tensor, self._machine), tensor.shape, tensor.order, tensor.dtype)

    def _region(self, tensor: Tensor) -> Region:
        views: list[Tensor] = []
        while tensor not in self._regions and isinstance(tensor.op, ViewOp):
            views.append(tensor)
            (tensor,) = tensor.inputs
        if tensor not in self._regions:
            self._regions[tensor] = self._fresh(tensor)
            if isinstance(tensor.op, Literal):
                self._copy(tensor, self._regions[tensor])
        for node in reversed(views):
            self._regions[node] = self._view(node, self._regions[node.inputs[0]])
        return self._regions[views[0] if views else tensor]

    def _view(self, node: Tensor, x: Region) -> Region:
        match node.op:
            case Transpose(axes):
                return x.transposed(axes)
            case Slice(ranges):
                return x.sliced(ranges)
            case Broadcast():
                return x.broadcast(node.shape)
            case Slide(axis, windows, outputs):
                return x.slid(axis, windows, outputs)
        if view := x.reshaped(node.shape):
            return view
        # A reshape that these strides cannot express. If its result is not plain, it keeps its input's own order.
        (source,), view = node.inputs, self._fresh(node)
        order = None if node.order == plain(node.ndim) else source.order
        self._copy(source, Region.dense(view.buffer, source.shape, order, node.dtype), node)
        return view

    def _run(self, group: Group) -> None:
        members = list(group.members)
        shape, op = members[0].shape, group.anchors[0].op if group.anchors else None
        operands = tuple(self._region(x).broadcast(shape) for x in group.epilogue.operands)
        results = tuple(map(self._region, members))
        overwrites = any(x in self._expendable for x in group.epilogue.operands)
        in_place = overwrites and group.works_in_place
        out = Fusion(group.epilogue.formula(members, group.anchors), operands, results, in_place)
        if same(members[0].count, 0):
            return
        inputs = [x for anchor in group.anchors for x in anchor.inputs]
        if op is None:
            launch, algorithm = self._map(out), "map"
        elif isinstance(op, Reduce):
            arrays = [self._region(x) for x in group.terms.operands] or results[:1]
            terms = Fusion(group.terms.formula(inputs), tuple(x.broadcast(inputs[0].shape) for x in arrays), ())
            layout = long_axes(inputs[0].order, inputs[0].shape)
            reduced = [axis for axis in layout if axis in op.axes]
            launch = reductions.reduce(op.kind, terms, reduced, layout[-1:] == reduced[-1:], out, self._machine)
            algorithm = op.kind
        else:
            assert isinstance(op, Kernel)
            launch, algorithm = self._kernel(op, list(map(self._region, inputs)), out), op.algorithm(*inputs)
        computes = [*group.terms.nodes, *group.anchors, *group.epilogue.nodes]
        multiply_adds = sum(y.op.multiply_adds(y, *y.inputs) for y in group.anchors)
        pairs = _alike(out, [*map(self._region, inputs)]) if op is None or in_place else ()
        self.steps.append(Step(launch, algorithm, multiply_adds, computes, pairs))

    def _map(self, out: Fusion[Region]) -> Launch:
        kind = maps.apply, repr(out.formula), out.in_place, self._machine
        return self._launches.of(kind, out.arrays, lambda *arrays: maps.apply(out.holding(arrays), self._machine))

    def _kernel(self, op: Kernel, inputs: Sequence[Region], out: Fusion[Region]) -> Launch:
        def launch(*regions: Region) -> Launch:
            order = op.result_order(out.results[0].shape)
            arrays = [region.transposed(order) for region in regions[len(inputs) :]]
            return op.launch(regions[: len(inputs)], out.holding(arrays), self._machine)

        kind = op, repr(out.formula), out.in_place, self._machine  # as text, since 1 and 1.0 differ in a formula
        return self._launches.of(kind, [*inputs, *out.arrays], launch)

    def _move(self, node: Tensor) -> None:
        match node.op:
            case Assemble(places=places):
                for part, place in zip(node.inputs, places, strict=True):
                    self._copy(part, self._region(node).sliced(place), node)
            case Copy():
                source = self._region(*node.inputs)
                in_place = self._fresh(node)._replace(buffer=source.buffer, offset=source.offset)
                if source.coincides(in_place):
                    self._regions[node] = in_place
                else:
                    self._copy(node.inputs[0], self._region(node), node)
            case Callback():
                regions = [self._region(x) for x in (*node.inputs, node)]
                addresses = tuple(Address(region.buffer, region.offset) for region in regions)
                self.steps.append(Step(Launch(_in_python, 0, addresses), IN_PYTHON, 0, [node]))
            case _:
                raise NotImplementedError(f"the CPU back end cannot run {node!r}")

    def _copy(self, x: Tensor, destination: Region, purpose: Tensor | None = None) -> None:
        if same(destination.size, 0):
            return
        computes = [x if purpose is None else purpose]
        if isinstance(x.op, Literal):
            fill = Fusion(Formula(results=(x.op.value,)), (), (destination,))
            self.steps.append(Step(maps.apply(fill, self._machine), "fill", 0, computes))
        elif not (source := self._region(x)).coincides(destination):
            copy = partial(maps.copy, machine=self._machine)
            launch = self._launches.of((maps.copy, self._machine), [source, destination], copy)
            self.steps.append(Step(launch, "copy", 0, computes))

    def _output(self, tensor: Tensor, order: Order) -> Buffer:
        region, own = self._region(tensor), Buffer.holding(tensor, self._machine)
        buffer, wanted = region.buffer, Region.dense(own, tensor.shape, order, tensor.dtype)
        assert isinstance(buffer, Buffer)
        exact = same(buffer.size, own.size) and region.coincides(wanted._replace(buffer=buffer))
        if buffer in self._taken or not exact:
            buffer = own
            self._copy(tensor, wanted)
        self._taken.add(buffer)
        return buffer


def _in_python(task: Task, *addresses: object) -> None:
    """The kernel of a step that has no tasks, because the plan itself does its work."""


def _alike(out: Fusion[Region], inputs: Sequence[Region]) -> list[tuple[Any, Any]]:
    """Each result with each operand that is read only where that is written, and is none of a kernel's inputs."""
    pairs = []
    for y in out.results:
        clashing = {x.buffer for x in out.operands if not x.coincides(y._replace(buffer=x.buffer))}
        clashing.update(x.buffer for x in inputs)
        if sum(other.buffer is y.buffer for other in out.arrays) == 1:
            pairs += [(y.buffer, x.buffer) for x in out.operands if x.buffer not in clashing]
    return pairs


def _keeps_vectors(part: Tensor, whole: Region, place: Ranges) -> bool:
    """Whether the part's innermost axis would still be contiguous."""
    return all(same(whole.sliced(place).strides[axis], 1) for axis in long_axes(part.order, part.shape)[-1:])
