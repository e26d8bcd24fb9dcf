"""Grouping a graph's nodes into kernels.

Pointwise ops are inlined into what reads them, and what must be stored is computed, where possible, as the epilogue of
the kernel that makes its last input. None of this changes how any value is rounded.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from caffelite.engine.cpu.primitives import Kernel, WholeKernel
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.ops.pointwise import FUNCTIONS, Pointwise
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.sizes import identity, same_shape, settled
from caffelite.ir.tensor import Tensor, topological
from caffelite.kernels.formula import Formula, Operand

_LONGEST_FORMULA = 24
_MOST_SUMS = 8  # two BatchNorms that share a gradient, as where a residual branch joins, take seven


@dataclass(eq=False)
class Expression:
    """Pointwise nodes in order, and the tensors from outside that they read."""

    nodes: dict[Tensor, None] = field(default_factory=dict)
    operands: dict[Tensor, None] = field(default_factory=dict)

    def formula(self, results: Sequence[Tensor], given: Sequence[Tensor] = ()) -> Formula:
        values = [*given, *self.operands, *self.nodes]
        numbers = {tensor: number for number, tensor in enumerate(values)}

        def refer(x: Tensor) -> Operand:
            return x.op.value if isinstance(x.op, Literal) else numbers[x]

        instructions = [(x.op.function, tuple(map(refer, x.inputs))) for x in self.nodes if isinstance(x.op, Pointwise)]
        return Formula(tuple(instructions), tuple(map(refer, results)))


@dataclass(eq=False)
class Group:
    """What one kernel computes: its anchors, and pointwise nodes after them."""

    anchors: list[Tensor]
    """A plain map has none, and reductions that sweep the same arrays share a kernel."""
    members: dict[Tensor, None]
    """The anchors and the pointwise nodes that others may read. In the end, only those that others do read."""
    epilogue: Expression = field(default_factory=Expression)
    terms: Expression = field(default_factory=Expression)
    """What a reduction evaluates for each element."""

    def absorb(self, node: Tensor, expression: Expression) -> None:
        self.epilogue.operands |= {x: None for x in expression.operands if x not in self.members}
        self.epilogue.nodes |= expression.nodes
        self.members[node] = None

    def sweep_also(self, node: Tensor, terms: Expression) -> None:
        self.terms.operands |= terms.operands
        self.terms.nodes |= terms.nodes
        self.anchors.append(node)
        self.members[node] = None

    @property
    def works_in_place(self) -> bool:
        return all(isinstance(anchor.op, Kernel) and anchor.op.works_in_place for anchor in self.anchors)

    @property
    def reads(self) -> list[Tensor]:
        direct = [x for anchor in self.anchors if isinstance(anchor.op, Kernel) for x in anchor.inputs]
        return [*direct, *self.terms.operands, *self.epilogue.operands]


_NO_SWEEP = -1, Group([], {})


def fuse(roots: Sequence[Tensor], given: Container[Tensor], expendable: Container[Tensor] = ()) -> list[Group | Tensor]:
    """The groups, and the nodes that belong to none, in an order in which they can run.

    What is `expendable` is read only by groups that could write over it.
    """
    # Shallow results come first: so a layer's weights are updated while its gradient is still in the cache.
    nodes = [
        node
        for node in topological(sorted(roots, key=lambda root: root.depth), stop=given)
        if not isinstance(node.op, Literal)
    ]
    inlined = _inlined(nodes, set(roots))
    sequence: list[Group | Tensor] = []
    ready: dict[Tensor, int] = {}  # where in the sequence each tensor is complete
    sweeps: dict[tuple[object, ...], tuple[int, Group]] = {}  # the latest reduction of a kind over each array
    for node in nodes:
        if node in inlined:
            continue
        ready[node] = len(sequence)
        if isinstance(node.op, Pointwise):
            expression = _expression(node.inputs, inlined)
            expression.nodes[node] = None
            last = max((ready.get(x, -1) for x in expression.operands), default=-1)
            host = sequence[last] if last >= 0 else None
            latest = [x for x in expression.operands if ready.get(x) == last]
            in_place = any(x in expendable for x in expression.operands)
            if isinstance(host, Group) and _can_absorb(host, node, latest) and (host.works_in_place or not in_place):
                ready[node] = last
            else:
                sequence.append(host := Group([], {}))
            host.absorb(node, expression)
        elif isinstance(node.op, Reduce):
            terms = _expression(node.inputs, inlined)
            (swept,) = node.inputs
            kind = node.op, identity(tuple(map(settled, swept.shape))), swept.order
            keys = [(kind, x) for x in terms.operands if same_shape(x.shape, swept.shape)]
            last = max((ready.get(x, -1) for x in terms.operands), default=-1)
            ready[node], sweep = max((sweeps.get(key, _NO_SWEEP) for key in keys), default=_NO_SWEEP, key=itemgetter(0))
            if ready[node] <= last or len(sweep.anchors) == _MOST_SUMS:
                ready[node] = len(sequence)
                sequence.append(sweep := Group([], {}))
            sweep.sweep_also(node, terms)
            sweeps |= dict.fromkeys(keys, (ready[node], sweep))
        elif isinstance(node.op, ViewOp):
            ready[node] = ready.get(node.inputs[0], -1)
        else:
            sequence.append(Group([node], {node: None}) if isinstance(node.op, Kernel) else node)

    read = {x for item in sequence for x in (item.reads if isinstance(item, Group) else item.inputs)}
    read.update(roots, (node.inputs[0] for node in nodes if isinstance(node.op, ViewOp)))
    for item in sequence:
        if isinstance(item, Group):
            item.members = {member: None for member in item.members if member in read}
    return sequence


def _can_absorb(group: Group, node: Tensor, latest: Collection[Tensor]) -> bool:
    first = next(iter(group.members))
    alike = not isinstance(first.op, WholeKernel) and same_shape(first.shape, node.shape) and first.order == node.order
    return alike and len(group.epilogue.nodes) < _LONGEST_FORMULA and all(x in group.members for x in latest)


def _inlined(nodes: Sequence[Tensor], roots: Container[Tensor]) -> set[Tensor]:
    """The pointwise nodes that are computed by each kernel that needs them, and not stored."""
    users: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)

    owners: dict[Tensor, set[Tensor]] = {}  # the nodes that are stored with an inlined node's help
    lengths: defaultdict[Tensor, int] = defaultdict(int)
    for node in reversed(nodes):
        if not isinstance(node.op, Pointwise) or node in roots or not all(_can_inline(node, u) for u in users[node]):
            continue
        mine = set().union(*(owners.get(user, {user}) for user in users[node]))
        # Storing a cheap function of one array instead of that array would save nothing.
        arrays = {x for x in node.inputs if same_shape(x.shape, node.shape) and not x.learned}
        cheap = not FUNCTIONS[node.op.function].costly and len(arrays) < 2
        if (len(mine) == 1 or cheap) and all(lengths[owner] < _LONGEST_FORMULA for owner in mine):
            owners[node] = mine
            for owner in mine:
                lengths[owner] += 1
    return set(owners)


def _can_inline(node: Tensor, user: Tensor) -> bool:
    return isinstance(user.op, Reduce) or (isinstance(user.op, Pointwise) and same_shape(user.shape, node.shape))


def _expression(tensors: Sequence[Tensor], inlined: Container[Tensor]) -> Expression:
    expression = Expression()

    def visit(x: Tensor) -> None:
        if x in inlined and x not in expression.nodes:
            for operand in x.inputs:
                visit(operand)
            expression.nodes[x] = None
        elif x not in inlined and not isinstance(x.op, Literal):
            expression.operands[x] = None

    for tensor in tensors:
        visit(tensor)
    return expression
