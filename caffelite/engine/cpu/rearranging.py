"""Rewrites that give the same results with less work or less traffic.

Each looks only at the graph, never at which results are stored, so that reading a blob cannot change how another is
rounded. What a rewrite bypasses stays in the graph, for whoever asks for its blob.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import is_

from caffelite.ir.expressions import is_recording
from caffelite.ir.ops.assembly import Assemble, Range, Slice, concatenate, whole
from caffelite.ir.ops.convolution import Convolution
from caffelite.ir.ops.normalization import ChannelNorm
from caffelite.ir.ops.pointwise import Pointwise, Reloaded
from caffelite.ir.ops.pooling import Pool
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Op, Tensor, topological
from caffelite.ir.window import Window
from caffelite.kernels.costs import Caches

_FARTHEST = 8  # ops that are redone for a strided reader
_MOST_CACHE = 8 << 20  # floats of the last cache to count on: a larger one is shared by many cores
_MOST_PIECES = 32

Strides = tuple[int, ...]


def rearranged(results: Sequence[Tensor], caches: Caches) -> Mapping[Tensor, Tensor]:
    """For every node, one with the same value."""
    nodes = topological(results)
    thin = _Thinning(results).rebuilt if any(map(_skips, nodes)) else {node: node for node in nodes}
    room = min(caches.l3, _MOST_CACHE) * 3 // 16
    # With Sizes, the number of pieces would vary.
    if is_recording() or not any(_goes_by_image(node, room) for node in nodes):
        return thin
    pieces = _Piecemeal([thin[x] for x in results], room).rebuilt
    return {x: pieces[y] for x, y in thin.items() if y in pieces}


class _Rewrite:
    """Rebuilds a graph from the bottom up."""

    ignored: tuple[type[Op], ...] = ()
    """The ops that do not count as users of their inputs."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        self.nodes = topological(results)
        readers = [node for node in self.nodes if not isinstance(node.op, self.ignored)]
        read = {x for node in readers for x in node.inputs}
        self.users: defaultdict[Tensor, set[Tensor]] = defaultdict(set)
        for node in readers:
            if node in read or not isinstance(node.op, Pointwise):  # not the side branches that folding leaves behind
                for x in node.inputs:
                    self.users[x].add(node)
        self.rebuilt: dict[Tensor, Tensor] = {}
        self.survey()
        for node in self.nodes:
            better, inputs = self.improved(node), tuple([self.rebuilt[x] for x in node.inputs])
            if better is None:
                better = node if all(map(is_, inputs, node.inputs)) else node.op(*inputs)
            self.rebuilt[node] = better

    def survey(self) -> None:
        pass

    def improved(self, node: Tensor) -> Tensor | None:
        raise NotImplementedError


class _Thinning(_Rewrite):
    """Where only strided 1x1 convolutions read a tensor, as in a ResNet, compute only the pixels that they take."""

    ignored = (Reloaded,)

    def improved(self, node: Tensor) -> Tensor | None:
        strides = _skips(node)
        if strides and all(_skips(user) == strides for user in self.users[node.inputs[0]]):
            return self._convolution(node, (1,) * len(strides), _FARTHEST)
        return None

    def _every(self, strides: Strides, x: Tensor, reach: int) -> Tensor:
        """x[:, :, ::strides], by redoing up to `reach` ops."""
        if reach and x.ndim and not x.learned and not isinstance(x.op, Reloaded):
            if isinstance(x.op, Convolution):
                return self._convolution(x, strides, 0 if len(self.users[x.inputs[0]]) > 1 else reach - 1)
            if isinstance(x.op, Pointwise):
                return x.op(*(self._every(strides, y, 0 if len(self.users[y]) > 1 else reach - 1) for y in x.inputs))
        pixels = (Range(0, ceil_div(size, stride), stride) for size, stride in zip(x.shape[2:], strides, strict=False))
        return Slice((*whole(x.shape[:2]), *pixels))(self.rebuilt[x])

    def _convolution(self, y: Tensor, strides: Strides, reach: int) -> Tensor:
        op, (x, weights) = y.op, y.inputs
        assert isinstance(op, Convolution)
        windows = tuple(w._replace(stride=w.stride * n) for w, n in zip(op.windows, strides, strict=True))
        space = tuple(ceil_div(size, stride) for size, stride in zip(op.space, strides, strict=True))
        if not _is_pointwise(op):
            return replace(op, windows=windows, space=space)(self.rebuilt[x], self.rebuilt[weights])
        pixels = self._every(tuple(window.stride for window in windows), x, reach)
        return replace(op, windows=(Window(1),) * len(space), space=space)(pixels, self.rebuilt[weights])


def _is_pointwise(op: Convolution) -> bool:
    return all(window.size == 1 and window.pad == 0 for window in op.windows)


def _skips(node: Tensor) -> Strides | None:
    """The strides, if the node is a 1x1 convolution that leaves pixels out."""
    if isinstance(node.op, Convolution) and _is_pointwise(node.op) and any(w.stride > 1 for w in node.op.windows):
        return tuple(window.stride for window in node.op.windows)
    return None


class _Piecemeal(_Rewrite):
    """Take a large batch through a stretch of large tensors a few images at a time, so that they stay in the cache."""

    def __init__(self, results: Sequence[Tensor], room: int) -> None:
        """A tensor of `room` floats and its neighbours stay in the last cache."""
        self._room = room
        super().__init__(results)

    def survey(self) -> None:
        ends: dict[Tensor, Tensor] = {}
        self._stretches: defaultdict[Tensor, list[Tensor]] = defaultdict(list)  # by their last node, backwards
        for node in reversed(self.nodes):
            if _goes_by_image(node, self._room):
                theirs = {ends.get(user) for user in self.users[node]}
                fused = all(isinstance(user.op, Pointwise) for user in self.users[node])
                end = theirs.pop() if len(theirs) == 1 and (fused or node.count > 2 * self._room) else None
                ends[node] = node if end is None else end
                self._stretches[ends[node]].append(node)

    def improved(self, node: Tensor) -> Tensor | None:
        stretch = self._stretches.get(node, [])
        if sum(not isinstance(x.op, Pointwise | Assemble) for x in stretch) < 2:
            return None
        batch = node.shape[0]
        images = max(batch * self._room // max(x.count for x in stretch), ceil_div(batch, _MOST_PIECES))
        return concatenate([self._piece(stretch, n, n + images) for n in range(0, batch, images)], 0)

    def _piece(self, stretch: Sequence[Tensor], start: int, stop: int) -> Tensor:
        piece: dict[Tensor, Tensor] = {}
        for y in reversed(stretch):
            batched = {
                x for x in y.inputs[: 1 if isinstance(y.op, Convolution) else None] if x.shape[:1] == y.shape[:1]
            }
            piece |= {x: self.rebuilt[x].along(0, start, stop) for x in batched if x not in piece}
            inputs = [piece[x] if x in batched else self.rebuilt[x] for x in y.inputs]
            piece[y] = concatenate(inputs, 1) if isinstance(y.op, Assemble) else y.op(*inputs)
        return piece[stretch[0]]


def _goes_by_image(node: Tensor, room: int) -> bool:
    if node.ndim < 4 or node.shape[0] < 2 or node.learned:
        return False
    if isinstance(node.op, Convolution):
        return node.inputs[1].count < room // 8  # every piece reads the weights again
    if isinstance(node.op, Assemble):
        return all(x.shape[:1] + x.shape[2:] == node.shape[:1] + node.shape[2:] for x in node.inputs) and (
            concatenate(node.inputs, 1) is node
        )
    return isinstance(node.op, Pointwise | Pool | ChannelNorm)
