"""Which of a pass's traced programs fits the blobs as they are now."""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, replace

from caffelite.engine import cpu
from caffelite.engine.backend import Program
from caffelite.engine.binding import Binding
from caffelite.engine.blob import Blob
from caffelite.engine.cpu import Workspace
from caffelite.engine.footprint import Footprint, results_of
from caffelite.engine.graph import Graph
from caffelite.engine.recent import Recent
from caffelite.engine.tensor import Shape
from caffelite.errors import CaffeError
from caffelite.garbage import uncollected
from caffelite.jit import current_target, using

_SHAPES_REMEMBERED = 64
_SIZES_TUNED = 2
"""A pass that meets more image sizes than this, as over a pyramid, goes on with kernels that serve every size."""


@dataclass(slots=True)
class _Trace:
    """A binding, with all that its trace took for granted."""

    binding: Binding
    shapes: dict[Blob, Shape]
    wirings: dict[Blob, int]
    """How often each blob that it touches had been rewired."""
    checked: int
    """How often any blob had been rewired when the `wirings` were last found to hold."""

    def fits(self) -> bool:
        for blob, shape in self.shapes.items():
            if blob.shape != shape:
                return False
        if (rewirings := Blob.rewirings) != self.checked:
            if any(blob.wiring != wiring for blob, wiring in self.wirings.items()):
                return False
            self.checked = rewirings
        return True


class Traces:
    """A pass is traced once for each set of shapes that it meets on one device."""

    def __init__(self, workspace: Workspace, gpu: str | None) -> None:
        self._workspace, self.gpu = workspace, gpu
        self._latest: _Trace | None = None
        self._by_shapes: Recent[tuple[Shape, ...], _Trace] = Recent(_SHAPES_REMEMBERED)
        self._sizes: set[tuple[Shape, ...]] = set()

    def fitting(self, trace: Callable[[], Graph]) -> Binding:
        """The binding for the blobs' present shapes and storages. If there is none yet, `trace` gives its graph."""
        if (found := self._latest) is not None:
            if found.fits():
                return found.binding
            found = self._by_shapes.find(tuple([blob.shape for blob in found.shapes]))
            found = found if found is not None and found.fits() else None
        if found is None:
            found = copy_context().run(self._new, trace)  # so that no exception leaves a context variable set
            self._by_shapes.keep(tuple(found.shapes.values()), found)
        self._latest = found
        return found.binding

    @uncollected()
    def _new(self, trace: Callable[[], Graph]) -> _Trace:
        rewirings, graph, double = Blob.rewirings, trace(), self._workspace.double
        for storage in (*graph.writes, *(storage for storage, _ in graph.sources.values())):
            if double:
                storage.make_double()
            elif storage.double:
                raise CaffeError("a net in f64 shares blobs with this one, which must therefore be in f64 too")
        if len(self._sizes) <= _SIZES_TUNED:
            self._sizes.add(tuple(shape[2:] for shape in graph.assumed.values()))
        target = current_target().doubled() if double else current_target()
        with using(replace(target, any_size=len(self._sizes) > _SIZES_TUNED)):
            program = self._program(graph)
            binding = Binding(program, Footprint(graph, program), double)
        return _Trace(binding, graph.assumed, graph.touched, rewirings)

    def _program(self, graph: Graph) -> Program:
        results = results_of(graph)
        changed = {source for source, (storage, _) in graph.sources.items() if storage in graph.writes}
        if self.gpu is None:
            return cpu.Program(results, changed, graph.parts, self._workspace)
        from caffelite.engine import gpu  # which imports PyTorch

        return gpu.Program(results, changed, graph.parts, self.gpu, self._workspace.double)
