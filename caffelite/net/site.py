"""A layer in its place in a net, and what it adds to a forward or a backward pass."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from caffelite.engine import Action, Blob, Graph, Role, Traced, full
from caffelite.errors import CaffeError, ShapeError, blaming
from caffelite.layers import Layer, OpLayer
from caffelite.layers.op_layer import Rounding
from caffelite.layers.python import Python
from caffelite.net.gradient_flow import Flow


@dataclass(eq=False)
class Version:
    """One of the values that a blob takes in turn as layers work on it in place."""

    name: str
    blob: Blob
    kept: Blob | None = None
    """If a later layer overwrites it: where it is kept for the backward pass. This shares the blob's diff."""


@dataclass(eq=False)
class Site:
    layer: Layer
    place: str
    """For errors: the file, the line and the layer."""
    bottoms: list[Version]
    tops: list[Version]
    loss_weights: list[float]
    flow: Flow = field(init=False)
    rounding: Rounding = field(default_factory=Rounding)

    def __post_init__(self) -> None:
        self.bottom, self.top = [v.blob for v in self.bottoms], [v.blob for v in self.tops]
        self.overwrites = [version for version in self.bottoms if version.blob in self.top]
        self._kept = {v.blob: v.kept for v in self.overwrites if v.kept is not None}
        # A layer in NumPy reads a copy of what it overwrites. pycaffe's layers expect the very blob, as both.
        as_it_is = isinstance(self.layer, OpLayer | Python)
        self._given = self.bottom if as_it_is else [self._kept.get(blob, blob) for blob in self.bottom]

    @property
    def is_source(self) -> bool:
        """Whether it is an Input or a data layer."""
        return not self.bottoms and not isinstance(self.layer, OpLayer)

    def does(self, *verbs: str) -> bool:
        """Whether the layer does anything for any of these verbs."""
        return any(getattr(type(self.layer), verb) is not getattr(Layer, verb) for verb in verbs)

    def setup(self) -> None:
        with blaming(self.place), self._showing_bottoms(lambda blob: blob.shape):
            self.layer.check_counts(self.bottom, self.top)
            self.layer.setup(self._given, self.top)
            if not isinstance(self.layer, OpLayer):
                self.layer.reshape(self._given, self.top)

    def reshape(self) -> None:
        if self._given is not self.bottom:
            for blob, keep in self._kept.items():
                keep.reshape_like(blob)
        with blaming(self.place), self._showing_bottoms(lambda blob: blob.shape):
            self.layer.reshape(self._given, self.top)

    def reshaping(self) -> list[Action]:
        """`reshape` as a part of a pass, which then serves many shapes."""
        layer = self.layer
        if not isinstance(layer, OpLayer) or type(layer).reshape is not OpLayer.reshape:
            return [self.reshape] * self.does("reshape")

        def trace(graph: Graph) -> None:
            with self._showing_bottoms(graph.shape):
                layer.trace_shapes(graph, self.bottom, self.top)

        return [Traced(layer.name, self.place, trace)]

    def forward(self, role: Callable[[Blob], Role]) -> list[Action]:
        layer = self.layer
        if not isinstance(layer, OpLayer):
            return [self._forward_in_python] * self.does("reshape", "forward")

        def trace(graph: Graph) -> None:
            with self._showing_bottoms(graph.shape):
                layer.trace_forward(graph, self.bottom, self.top, self._kept, role, self.rounding, self.flow.needed)

        return [Traced(layer.name, self.place, trace, layer.advance)]

    def backward(self, role: Callable[[Blob], Role], intact: Container[Version]) -> list[Action]:
        """`intact` are the versions whose in-place successor has not run since they were written."""
        if not self.flow.needed:
            return []
        labels = [self._kept[b] for n, b in enumerate(self.bottom) if n in self.layer.labels and b in self._kept]

        def clear(graph: Graph) -> None:
            """A label has no gradient, but one that was overwritten shares its diff with a top."""
            for blob in labels:
                graph.write_diff(blob, full(graph.shape(blob), 0))

        return self._gradient(role, intact) + [Traced(self.layer.name, self.place, clear)] * bool(labels)

    def _gradient(self, role: Callable[[Blob], Role], intact: Container[Version]) -> list[Action]:
        layer = self.layer
        bottom, top = (
            [v.blob if v.kept is None or v in intact else v.kept for v in side] for side in (self.bottoms, self.tops)
        )
        if not isinstance(layer, OpLayer):
            return [partial(self._backward_in_python, top, bottom)] * self.does("backward")
        wanted = self.flow.bottoms + self.flow.params
        trace = partial(
            layer.trace_backward, top=self.top, bottom=self.bottom, wanted=wanted, seen=bottom + top, role=role
        )
        return [Traced(layer.name, self.place, trace)]

    def _forward_in_python(self) -> None:
        for blob, keep in self._kept.items():
            keep.copy_from(blob)
        try:
            self.layer.reshape(self._given, self.top)
            self.layer.forward(self._given, self.top)
        except CaffeError:
            with blaming(self.place), self._showing_bottoms(lambda blob: blob.shape):
                raise

    def _backward_in_python(self, top: list[Blob], bottom: list[Blob]) -> None:
        try:
            self.layer.backward(top, self.flow.bottoms, bottom)
        except CaffeError:
            with blaming(self.place):
                raise

    @contextmanager
    def _showing_bottoms(self, shape: Callable[[Blob], tuple[int, ...]]) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            if self.bottoms:
                error.args = (f"{error} (bottoms: {', '.join(f'{v.name!r} {shape(v.blob)}' for v in self.bottoms)})",)
            raise


BackwardStep = Callable[[Site, Callable[[Blob], Role], Container[Version]], list[Action]]
"""What a layer adds to a backward pass: `Site.backward`, or a variant of it."""
