"""Which of a pass's traced programs fits the blobs as they are now.

The first trace is for the shapes at hand alone. Once others come, the axes that have changed become variables, and one
trace serves every shape that passes its guards. Shapes that then stay for long get a trace of their own again, whose
kernels are tuned to them. All of these give the same bits.
"""

from collections.abc import Callable
from contextvars import copy_context
from operator import attrgetter

from caffelite import debug
from caffelite.engine import cpu
from caffelite.engine.backend import Program, owners_of
from caffelite.engine.binding import Binding
from caffelite.engine.blob import Blob
from caffelite.engine.cpu import Workspace
from caffelite.engine.extents import Extents, ShapeTable
from caffelite.engine.footprint import Footprint, expendable_in, results_of
from caffelite.engine.graph import Graph
from caffelite.engine.variation import Symbols, Variation
from caffelite.errors import CaffeError
from caffelite.garbage import uncollected
from caffelite.ir.dtypes import DType
from caffelite.ir.printing import graph_lines, size_lines
from caffelite.ir.sizes import hint
from caffelite.ir.tensor import Shape

_TRACES_REMEMBERED = 64
_RUNS_BEFORE_TUNING = 32
_FAULTS_OF_A_LAYER = TypeError, ValueError, AttributeError, AssertionError, IndexError, KeyError
"""What code raises that cannot work with a Size in place of an int."""
_shape = attrgetter("shape")

Tracer = Callable[[Graph], None]


class _Trace:
    """A binding, with all that its trace took for granted."""

    def __init__(self, graph: Graph, program: Program, symbols: Symbols, rewirings: int, dtype: DType) -> None:
        self._table, self._variables = ShapeTable(), symbols.places
        self.is_symbolic = bool(symbols.places)
        self.gains_by_tuning = self.is_symbolic and bool(graph.writes)
        self._blobs = list(graph.assumed)
        self._assumed = list(map(self._table.number, graph.assumed.values()))
        self._wirings = graph.touched
        """How often each blob that it touches had been rewired."""
        self._checked = rewirings
        """How often any blob had been rewired when the `_wirings` were last found to hold."""
        self.binding = Binding(program, Footprint(graph, program, self._table), dtype)
        if symbols.places:
            sizes = [size for shape in graph.shapes.values() for size in shape]
            debug.show("graph", "sizes and guards", size_lines(symbols.scope, sizes))
        self._table.close(symbols.scope.guards)
        extents = self._table.at(tuple(map(hint, symbols.scope.variables)))
        if extents is None:
            raise MemoryError
        self.latest: tuple[list[Shape], Extents] = [extents.shapes[number] for number in self._assumed], extents
        """The blobs' shapes when it last fitted, and what follows from them."""

    def fit(self) -> Extents | None:
        """Its shapes for the blobs as they are now, or None if it does not serve those."""
        expected, _ = self.latest
        if not self.is_symbolic and expected and self._blobs[0].shape != expected[0]:
            return None
        shapes = [*map(_shape, self._blobs)]
        if shapes != expected and not self._resize(shapes):
            return None
        if (rewirings := Blob.rewirings) != self._checked:
            if any(blob.wiring != wiring for blob, wiring in self._wirings.items()):
                return None
            self._checked = rewirings
        return self.latest[1]

    def _resize(self, shapes: list[Shape]) -> bool:
        try:
            variables = tuple([blob.shape[axis] for blob, axis in self._variables])
        except IndexError:
            return False
        extents = self._table.at(variables) if variables and min(variables) > 1 else None
        if extents is None or shapes != [*map(extents.shapes.__getitem__, self._assumed)]:
            return False
        self.latest = shapes, extents
        return True


class Traces:
    """All traces of one pass on one device."""

    def __init__(self, workspace: Workspace, gpu: str | None) -> None:
        self._workspace, self.gpu = workspace, gpu
        self._variation = Variation()
        self._tuned: list[_Trace] = []
        self._symbolic: list[_Trace] = []
        """Both with the latest first."""
        self._current: _Trace | None = None
        self._extents: Extents | None = None
        self._repeats = 0

    def fitting(self, tracer: Tracer) -> tuple[Binding, Extents]:
        """The binding for the blobs' present shapes and storages, traced now if there is none yet."""
        trace = self._current
        extents = trace and trace.fit()
        if trace and extents and extents is self._extents:
            self._repeats += 1
            if self._repeats < _RUNS_BEFORE_TUNING or not trace.gains_by_tuning:
                return trace.binding, extents
            trace = self._new(tracer, tuned=True)
        else:
            still_fits = trace if extents else None
            found = _first_fit(self._tuned) or still_fits or _first_fit(self._symbolic)
            trace = found or self._new(tracer, tuned=self.gpu is not None)
        _, extents = trace.latest
        self._current, self._extents, self._repeats = trace, extents, 0
        return trace.binding, extents

    @uncollected()
    def _new(self, tracer: Tracer, *, tuned: bool) -> _Trace:
        variation, rewirings = self._variation.after(), Blob.rewirings
        while True:
            symbols = Symbols() if tuned else variation.symbols()
            # In a copy of the context, so that no exception leaves a context variable set.
            traced = copy_context().run(self._attempt, tracer, symbols)
            if traced:
                break
            variation = variation.pinning(symbols, everything=not symbols.scope.pinned)
        graph, program = traced
        trace = _Trace(graph, program, symbols, rewirings, self._workspace.dtype)
        self._variation = variation.after(graph.assumed)
        alike = self._symbolic if trace.is_symbolic else self._tuned
        alike[:] = trace, *alike[: _TRACES_REMEMBERED - 1]
        return trace

    def _attempt(self, tracer: Tracer, symbols: Symbols) -> tuple[Graph, Program] | None:
        """None if it must be tried again with fewer variables. So an error is always raised with the real sizes."""
        graph, scope = Graph(symbols.shape), symbols.scope
        with scope.recording():
            try:
                tracer(graph)
            except Exception as error:
                if scope.variables and (isinstance(error, CaffeError) or type(error) in _FAULTS_OF_A_LAYER):
                    return None
                raise
            program = None if scope.pinned else self._program(graph)
        return None if program is None or scope.pinned else (graph, program)

    def _program(self, graph: Graph) -> Program:
        dtype = self._workspace.dtype
        for storage in (*graph.writes, *graph.sources.values()):
            storage.promote(dtype)
            if storage.dtype != dtype:
                raise CaffeError("a net in f64 shares blobs with this one, which must therefore be in f64 too")
        results = results_of(graph)
        if debug.wanted("graph"):
            debug.show("graph", "traced", graph_lines(results, owners_of(graph.parts)))
        changed = {storage.serial for storage in (*graph.writes, *graph.learning)}
        if self.gpu is None:
            return cpu.Program(results, changed, graph.parts, self._workspace, expendable_in(graph))
        from caffelite.engine import gpu  # which imports PyTorch

        return gpu.Program(results, len(results) - len(graph.writes), changed, graph.parts, self.gpu, dtype)


def _first_fit(traces: list[_Trace]) -> _Trace | None:
    """The one that fits moves to the front."""
    for trace in traces:
        if trace.fit():
            traces[:] = trace, *(other for other in traces if other is not trace)
            return trace
    return None
