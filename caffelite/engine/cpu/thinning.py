"""Computing only the pixels that a strided reader takes.

Where nothing but 1x1 convolutions with a stride read a tensor, as between the stages of a ResNet, the ops that make it
are redone for those pixels alone. The whole tensor stays in the graph, for whoever asks for its blob.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from caffelite.engine.ops.convolution import Convolution
from caffelite.engine.ops.pointwise import Pointwise
from caffelite.engine.ops.views import Slice
from caffelite.engine.tensor import Tensor, topological
from caffelite.kernels.window import Window

_FARTHEST = 8  # ops back from the reader

Steps = tuple[int, ...]


class Thinning:
    """Rebuilds a graph, node by node from the bottom up."""

    def __init__(self, nodes: Sequence[Tensor]) -> None:
        read = {x for node in nodes for x in node.inputs}
        self._users: defaultdict[Tensor, set[Tensor]] = defaultdict(set)
        for node in nodes:
            if node in read or _skips(node):  # not the side branches that folding leaves behind
                for x in node.inputs:
                    self._users[x].add(node)
        self.rebuilt: dict[Tensor, Tensor] = {}
        for node in nodes:
            steps = _skips(node)
            if steps and all(_skips(user) == steps for user in self._users[node.inputs[0]]):
                self.rebuilt[node] = self._convolution(node, (1,) * len(steps), _FARTHEST)
            else:
                inputs = tuple([self.rebuilt[x] for x in node.inputs])
                self.rebuilt[node] = node if inputs == node.inputs else node.op(*inputs)

    def _every(self, steps: Steps, x: Tensor, reach: int) -> Tensor:
        """x[:, :, ::steps], by redoing up to `reach` ops."""
        if reach and x.ndim and not x.learned:
            if isinstance(x.op, Convolution):
                return self._convolution(x, steps, 0 if len(self._users[x.inputs[0]]) > 1 else reach - 1)
            if isinstance(x.op, Pointwise):
                return x.op(*(self._every(steps, y, 0 if len(self._users[y]) > 1 else reach - 1) for y in x.inputs))
        pixels = (range(0, size, step) for size, step in zip(x.shape[2:], steps, strict=False))
        return Slice((*map(range, x.shape[:2]), *pixels))(self.rebuilt[x])

    def _convolution(self, y: Tensor, steps: Steps, reach: int) -> Tensor:
        op, (x, weights) = y.op, y.inputs
        assert isinstance(op, Convolution)
        windows = tuple(w._replace(stride=w.stride * step) for w, step in zip(op.windows, steps, strict=True))
        space = tuple(-(-size // step) for size, step in zip(op.space, steps, strict=True))
        if not _is_pointwise(op):
            return Convolution(windows, space, op.groups)(self.rebuilt[x], self.rebuilt[weights])
        pixels = self._every(tuple(window.stride for window in windows), x, reach)
        return Convolution((Window(1),) * len(space), space, op.groups)(pixels, self.rebuilt[weights])


def thinned(results: Sequence[Tensor]) -> Mapping[Tensor, Tensor]:
    """For every node, one with the same value."""
    return Thinning(topological(results)).rebuilt


def _is_pointwise(op: Convolution) -> bool:
    return all(window.size == 1 and window.pad == 0 for window in op.windows)


def _skips(node: Tensor) -> Steps | None:
    """The strides, if the node is a 1x1 convolution that leaves pixels out."""
    if isinstance(node.op, Convolution) and _is_pointwise(node.op) and any(w.stride > 1 for w in node.op.windows):
        return tuple(window.stride for window in node.op.windows)
    return None
