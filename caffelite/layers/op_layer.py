"""Layers that are written as a function of symbolic tensors. Shapes, gradients and speed follow from that function."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

from caffelite import rng
from caffelite.engine import Blob, Graph, Pass, Role, Shape, Tensor, Traced, Workspace, full, gradients, with_gradient
from caffelite.engine.recent import Recent
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.dtypes import F32, F64
from caffelite.ir.expressions import is_recording
from caffelite.ir.ops.leaves import Placeholder, Source
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.sizes import Size
from caffelite.ir.tensor import rewrite, topological
from caffelite.layers import fillers
from caffelite.layers.base import Layer
from caffelite.layers.keeping import Keeps, Kept
from caffelite.proto.caffe_pb2 import FillerParameter


class Learned(NamedTuple):
    """A parameter blob, and how it starts."""

    shape: Shape
    filler: FillerParameter = FillerParameter()


class Rounding:
    """What a net's precision does to the values that enter and leave a layer. By default, nothing."""

    def bottom(self, number: int, x: Tensor) -> Tensor:
        return x

    def parameter(self, number: int, x: Tensor) -> Tensor:
        return x

    def top(self, number: int, y: Tensor) -> Tensor:
        return y


class OpLayer(Layer):
    """Subclasses write `value`, and `parameters` if they have any."""

    value: Callable[..., Tensor | Sequence[Tensor]]
    """The tops, from the bottoms followed by the parameters."""
    shares_data = False
    """Whether the tops are the first bottom's elements in the same order, so that they can be the same memory."""
    shares_diff = False
    """Whether, besides that, its one top's diff is the bottom's."""
    keeps = Keeps()
    """What its gradient takes from the forward pass rather than from the blobs, since Caffe's layer does."""
    ignores_top = False
    """Whether Caffe's gradient reads only the bottom, where ours takes the top to save memory."""
    narrows: Literal["", "by itself", "as an epilogue"] = ""
    """Whether, and how, it works on rounded numbers in a net of a narrow precision. If not, it stays in float."""
    advance: Callable[[], None] | None = None
    """If a layer defines it, it runs before each forward pass: to draw a new seed, say."""
    top_count = 1

    @property
    def only_picks(self) -> bool:
        """Whether every element of the tops is one of the bottoms', so that they can share a quantisation's scale."""
        return self.shares_data

    def __setattr__(self, name: str, value: object) -> None:
        """A new list of `blobs` goes into the old one, which the net and its solver hold."""
        if name == "blobs" and name in vars(self):
            self.blobs[:] = value
        else:
            super().__setattr__(name, value)

    def parameters(self, *shapes: Shape) -> Iterable[Learned]:
        """Check the definition against the bottoms' shapes, and say which parameters the layer has."""
        return ()

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self.top_count = len(top)
        self._make_blobs(list(self.parameters(*[blob.shape for blob in bottom])))
        self._passes: Recent[tuple[object, ...], Pass] = Recent(4)
        self._overwritten = {blob: Blob() for blob in bottom if blob in top}
        self._kept = Kept(self.keeps, bottom, self.blobs, top)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.trace_shapes(graph := Graph(), bottom, top)
        for blob, shape in graph.shapes.items():
            blob.shape = shape

    def on_placeholders(
        self, bottom: Sequence[Blob], shape: Callable[[Blob], Shape] = attrgetter("shape")
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Stand-ins for the bottoms and the parameters, and the tops that the layer makes of them."""
        with Graph(shape).part(self.name, ""):
            inputs = _placeholders([shape(blob) for blob in (*bottom, *self.blobs)])
            return inputs, self._tops(inputs)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self.advance:
            self.advance()
        trace = partial(self.trace_forward, bottom=bottom, top=top, overwritten=self._overwritten)
        self._run_alone(trace, "forward", *bottom, *top)

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        wanted, seen = [*propagate_down, *[True] * len(self.blobs)], [self._overwritten.get(b, b) for b in bottom]
        trace = partial(self.trace_backward, top=top, bottom=bottom, wanted=wanted, seen=[*seen, *top])
        self._run_alone(trace, "backward", *bottom, *top, *propagate_down)

    def trace_shapes(self, graph: Graph, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Give the tops their shapes, and compute nothing."""
        inputs, tops = self.on_placeholders(bottom, graph.shape)
        graph.touched |= {blob: blob.wiring for blob in self.blobs}
        for blob, tensor in zip(top, tops, strict=True):
            graph.reshape(blob, tensor.shape)
        for tensor, keep in self._kept.beside(inputs, inputs[len(bottom) :], tops):
            graph.reshape(keep, tensor.shape)

    def trace_forward(
        self,
        graph: Graph,
        bottom: Sequence[Blob],
        top: Sequence[Blob],
        overwritten: dict[Blob, Blob],
        role: Callable[[Blob], Role] = lambda blob: Role.RESULT,
        rounding: Rounding = Rounding(),  # noqa: B008
        keeping: bool = True,
    ) -> None:
        """`overwritten` says where to keep, for the gradient, the value of each bottom that is also a top.

        Without `keeping`, no backward pass will come.
        """
        data, parameters = [graph.read(blob) for blob in bottom], [graph.read(b, learned=True) for b in self.blobs]
        inputs = [rounding.bottom(number, x) for number, x in enumerate(data)]
        inputs += [rounding.parameter(number, x) for number, x in enumerate(parameters)]
        for blob, keep in overwritten.items():
            graph.write(keep, graph.read(blob), Role.HIDDEN)
        tops = self._tops(inputs)
        for number, (blob, tensor) in enumerate(zip(top, tops, strict=True)):
            if self.shares_data and blob is not bottom[0] and blob.data_storage is bottom[0].data_storage:
                graph.reshape(blob, tensor.shape)
            else:
                graph.write(blob, rounding.top(number, tensor), role(blob))
        if keeping:
            for blob, keep in self._kept.beside(bottom, self.blobs, top):
                keep.channels_last = blob.channels_last
            for tensor, keep in self._kept.beside(data, parameters, tops):
                graph.write(keep, tensor, Role.HIDDEN)

    def trace_backward(
        self,
        graph: Graph,
        top: Sequence[Blob],
        bottom: Sequence[Blob],
        wanted: Sequence[bool],
        seen: Sequence[Blob],
        role: Callable[[Blob], Role] = lambda blob: Role.RESULT,
    ) -> None:
        """`wanted` is for the bottoms and parameters. `seen` holds the data that the bottoms and tops had."""
        if self.shares_diff and top[0].diff_storage is bottom[0].diff_storage:
            return
        groups = seen[: len(bottom)], self.blobs, seen[len(bottom) :]
        data = self._read(graph, self._kept.instead_of(*groups))
        inputs, outputs = data[: len(data) - len(top)], data[len(data) - len(top) :]
        xs = _placeholders([x.shape for x in inputs])
        with graph.for_gradients():
            ys = self._tops(xs)
        reshaped = any(graph.shape(blob) != graph.shape(keep) for blob, keep in self._kept.beside(*groups))
        if reshaped or [y.shape for y in ys] != [y.shape for y in outputs]:
            raise ShapeError("the bottoms have changed shape since the last forward pass")
        dys = [graph.read_diff(blob, y.shape) for blob, y in zip(top, ys, strict=True)]
        dxs = gradients(ys, dys, xs)

        # Where the gradient needs a top, it takes the one that the forward pass made.
        may_be_written = self.ignores_top and top[0] is not bottom[0] and isinstance(outputs[0].op, Source)
        actual = {} if may_be_written else dict(zip(ys, outputs, strict=True))
        actual |= zip(xs, inputs, strict=True)
        # Behind the dys lie all later layers, which need no rewriting. Simplifying reaches at most one op past a dy.
        actual |= {x: x for dy in dys for x in (dy, *dy.inputs)}
        if self.keeps.only_derived:
            derived = _derived([dx for dx in dxs if dx is not None], xs, dys, stop=actual)
            actual |= zip(derived, rewrite(derived, actual.copy()), strict=True)
            present = self._read(graph, [*groups[0], *self.blobs])
            actual |= {x: present[number] for number, x in enumerate(xs) if number not in self.labels}
        for number, (blob, x, dx) in enumerate(zip([*bottom, *self.blobs], xs, dxs, strict=True)):
            if wanted[number] and (dx is not None or number < len(bottom)):
                (dx,) = [full(x.shape, 0)] if dx is None else rewrite([dx], actual)
                graph.write_diff(blob, dx if number < len(bottom) else graph.read_diff(blob) + dx, role(blob))

    def _read(self, graph: Graph, blobs: Iterable[Blob]) -> list[Tensor]:
        return [graph.read(blob, learned=blob in self.blobs) for blob in blobs]

    def _tops(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tops = self.value(*inputs)
        if is_recording():
            _pin_sizes(vars(self), set())
        return [tops] if isinstance(tops, Tensor) else tops[: self.top_count]

    def _run_alone(self, trace: Callable[[Graph], None], *key: object) -> None:
        dtype = F64 if F64 in [blob.data_storage.dtype for blob in key if isinstance(blob, Blob)] else F32
        if (run := self._passes.find(key := (*key, dtype))) is None:
            run = self._passes.keep(key, Pass([Traced(self.name, repr(self).strip("<>"), trace)], Workspace(dtype)))
        run()

    def _make_blobs(self, learned: Sequence[Learned]) -> None:
        if self.blobs:  # the definition brought them, or the layer is set up again
            shapes = [blob.shape for blob in self.blobs]
            if len(shapes) != len(learned) or not all(map(_fits, self.blobs, (shape for shape, _ in learned))):
                raise DefinitionError(f"its blobs have shapes {shapes}, but must be {[shape for shape, _ in learned]}")
            for blob, (shape, _) in zip(self.blobs, learned, strict=True):
                blob.reshape(shape)
            return
        for shape, filler in learned:
            self.blobs.append(Blob(shape))
            fillers.check(shape, filler)
            self.blobs[-1].defer(partial(fillers.fill, shape, filler, rng.new_key()))
        frozen = sum(spec.lr_mult == 0 for spec in self.layer_param.param) == len(learned)
        designed = [f.type == "bilinear" or (f.type == "constant" and f.value != 0) for _, f in learned[:1]]
        rescales = any(f.type == "diagonal" for _, f in learned[:1])  # FlowNet's deploy nets, whose weights lack it
        self.self_sufficient = rescales or (frozen and all(designed))


class Elementwise(OpLayer, bottoms=1, tops=1):
    """y = formula(x). It runs alone or inside the kernel of the layer before it."""

    narrows = "as an epilogue"
    formula: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """dx from (x, y, dy), for where the chain rule is not what Caffe does or keeps more than it needs."""

    def value(self, x: Tensor) -> Tensor:
        y, gradient = self.formula(x), self.gradient
        return with_gradient(y, [x], lambda y, dy: [gradient(x, y, dy)]) if gradient else y


def _placeholders(shapes: Sequence[Shape]) -> list[Tensor]:
    return [Placeholder(tuple(shape), number)() for number, shape in enumerate(shapes)]


def _pin_sizes(kept: object, seen: set[int]) -> None:
    """A Size means nothing outside its trace. So those that a layer stores on itself must become plain ints."""
    if type(kept) is Size:
        int(kept)
    elif isinstance(kept, Tensor):
        _pin_sizes(kept.shape, seen)
    elif isinstance(kept, (dict, list, tuple)) and id(kept) not in seen:
        seen.add(id(kept))
        for item in kept.values() if isinstance(kept, dict) else kept:
            _pin_sizes(item, seen)


def _derived(dxs: list[Tensor], xs: list[Tensor], dys: list[Tensor], stop: Container[Tensor]) -> list[Tensor]:
    """The intermediate values in these gradients: what needs no dy, and is more than a view of an x."""
    views, backward, derived = set(xs), {x for dy in dys for x in (dy, *dy.inputs)}, []
    for node in topological(dxs, stop):
        if not backward.isdisjoint(node.inputs):
            backward.add(node)
        elif isinstance(node.op, ViewOp) and views.issuperset(node.inputs):
            views.add(node)
        else:
            derived.append(node)
    return derived


def _fits(blob: Blob, shape: Shape) -> bool:
    return blob.shape in (shape, (1,) * (4 - len(shape)) + shape)
