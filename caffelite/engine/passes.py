"""Running a traced stretch of a net on blobs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from caffelite import device
from caffelite.engine.backend import StepTime, owners_of
from caffelite.engine.cpu import Workspace
from caffelite.engine.graph import Graph
from caffelite.engine.traces import Traces
from caffelite.errors import blaming


class Traced(NamedTuple):
    """A part of a pass that is written in ops."""

    name: str
    place: str
    trace: Callable[[Graph], None]
    before: Callable[[], None] | None = None
    """Python that sets the part's own inputs, such as a seed or a learning rate, before each run."""


class Pass:
    """Traced parts, run as one program. One thread may run it at a time, while any may read its blobs."""

    def __init__(self, parts: Sequence[Traced], workspace: Workspace) -> None:
        self._parts, self._workspace = parts, workspace
        self._preludes = [part.before for part in parts if part.before]
        self._traces = Traces(workspace, gpu=None)

    def __call__(self) -> None:
        for prelude in self._preludes:
            prelude()
        if (gpu := device.current_gpu()) != self._traces.gpu:
            self._traces = Traces(self._workspace, gpu)
        try:
            binding, extents = self._traces.fitting(self._trace)
            binding.run(extents)
        except MemoryError:
            self._traces = Traces(self._workspace, gpu)
            with blaming(self._hungriest()):
                raise

    def profile(self, repeats: int) -> list[StepTime]:
        """Run the pass, and then time each of its steps without changing any blob."""
        self()
        binding, extents = self._traces.fitting(self._trace)
        return binding.profile(extents, repeats)

    def _trace(self, graph: Graph) -> None:
        for name, place, trace, _ in self._parts:
            with graph.part(name, place):
                trace(graph)

    def _hungriest(self) -> str:
        """The place to blame for a lack of memory: that of the first part with the largest tensor."""
        self._trace(graph := Graph())
        written = zip(self._parts, graph.parts, strict=True)
        owners = owners_of([(part.place, tensors) for part, (_, tensors) in written])
        return owners[max(owners, key=lambda tensor: tensor.count)] if owners else ""


Action = Traced | Callable[[], None]


def schedule(actions: Iterable[Action], workspace: Workspace) -> list[Callable[[], None]]:
    """Functions to call in turn: each stretch of traced actions becomes one Pass between the Python ones."""
    calls: list[Callable[[], None]] = []
    for traced, stretch in groupby(actions, lambda action: isinstance(action, Traced)):
        parts: list[Any] = list(stretch)
        calls += [Pass(parts, workspace)] if traced else parts
    return calls
