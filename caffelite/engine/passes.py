"""Running a traced stretch of a net on blobs."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from caffelite import device
from caffelite.engine import cpu
from caffelite.engine.backend import Program, StepTime, owners_of
from caffelite.engine.blob import Blob
from caffelite.engine.cpu import Workspace
from caffelite.engine.graph import Graph, Role
from caffelite.engine.memory import Layout, Value
from caffelite.engine.recent import Recent
from caffelite.engine.replay import Replay
from caffelite.engine.storage import Storage
from caffelite.engine.tensor import Shape, Tensor
from caffelite.errors import CaffeError, blaming
from caffelite.garbage import uncollected
from caffelite.jit import current_target, using

_Source = tuple[int, Storage, int, Layout]  # its number in the program, and how to read it

_SHAPES_REMEMBERED = 64
_SIZES_TUNED = 2
"""A pass that meets more image sizes than this, as over a pyramid, goes on with kernels that serve every size."""
_LARGE = 1 << 16
"""A result of this many floats frees its last value first, to be written into the same memory, which is in the cache.
Not so what the pass reads, nor if it checks its data: an interrupt or a refusal must leave those as they were."""
_PASSES_UNREAD = 3
"""After this many passes in which nobody read it, a blob that was stored for its readers is left pending again."""


class Traced(NamedTuple):
    """A part of a pass that is written in ops."""

    name: str
    place: str
    trace: Callable[[Graph], None]
    before: Callable[[], None] | None = None
    """Python that sets the part's own inputs, such as a seed or a learning rate, before each run."""


class Pass:
    """Traced parts, run as one program. They are traced once for each set of input shapes."""

    def __init__(self, parts: Sequence[Traced], workspace: Workspace) -> None:
        self._parts, self._workspace = parts, workspace
        self._preludes = [part.before for part in parts if part.before]
        self._assumed: list[Blob] = []
        self._bindings: Recent[tuple[Shape, ...], _Binding] = Recent(_SHAPES_REMEMBERED)
        self._key: list[Shape] = []
        self._sizes: set[tuple[Shape, ...]] = set()
        self._sharings = -1
        self._gpu: str | None = None
        self._latest: _Binding

    def __call__(self) -> None:
        for prelude in self._preludes:
            prelude()
        if (gpu := device.current_gpu()) != self._gpu:
            self._forget()
            self._gpu = gpu
        if self._sharings != Blob.sharings or [blob.shape for blob in self._assumed] != self._key:
            self._select()
        try:
            self._latest.run()
        except KeyboardInterrupt:
            self._forget()
            raise
        except MemoryError:
            self._forget()
            with blaming(self._hungriest()):
                raise

    def profile(self, repeats: int) -> list[StepTime]:
        """Run the pass, and then time each of its steps without changing any blob."""
        self()
        self._select()
        return self._latest.profile(repeats)

    def _forget(self) -> None:
        """Trace anew at the next call. A binding that was stopped may be halfway from one plan to another."""
        self._sharings, self._bindings = -1, Recent(_SHAPES_REMEMBERED)

    @uncollected()
    def _select(self) -> None:
        binding = self._bindings.find(tuple([blob.shape for blob in self._assumed]))
        if binding is None or not binding.still_applies():
            graph = self._trace()
            sizes = tuple(blob.shape[2:] for blob in graph.assumed)
            self._sizes = {*self._sizes, sizes} if len(self._sizes) <= _SIZES_TUNED else self._sizes
            target = current_target().doubled() if self._workspace.double else current_target()
            try:
                with using(replace(target, any_size=len(self._sizes) > _SIZES_TUNED)):
                    binding = _Binding(graph, self._workspace, self._gpu)
            except MemoryError:
                with blaming(self._hungriest()):
                    raise
            if self._assumed != list(graph.assumed):
                self._assumed, self._bindings = list(graph.assumed), Recent(_SHAPES_REMEMBERED)
            self._bindings.keep(tuple([blob.shape for blob in self._assumed]), binding)
        self._latest, self._sharings, self._key = binding, Blob.sharings, [blob.shape for blob in self._assumed]

    def _trace(self) -> Graph:
        graph = Graph()
        for name, place, trace, _ in self._parts:
            with graph.part(name, place):
                trace(graph)
        return graph

    def _hungriest(self) -> str:
        """The place to blame for a lack of memory: that of the first part with the largest tensor."""
        written = zip(self._parts, self._trace().parts, strict=True)
        owners = owners_of([(part.place, tensors) for part, (_, tensors) in written])
        return owners[max(owners, key=lambda tensor: tensor.count)] if owners else ""


class _Binding:
    """A program, with the storages that it reads and writes."""

    def __init__(self, graph: Graph, workspace: Workspace, gpu: str | None) -> None:
        writes, self._checks, self._shapes = graph.writes, graph.checks, list(graph.shapes.items())
        self._receivers = [(n, receive) for n, (_, receive) in enumerate(graph.deliveries, len(graph.checks))]
        shown = [check.tensor for check in graph.checks] + [tensor for tensor, _ in graph.deliveries]
        self._shown = len(shown)
        """How many results go to Python rather than to blobs. They come first."""
        results = shown + [write.tensor for write in writes.values()]
        self._double = workspace.double
        for storage in (*writes, *(storage for storage, _ in graph.sources.values())):
            if workspace.double:
                storage.make_double()
            elif storage.double:
                raise CaffeError("a net in f64 shares blobs with this one, which must therefore be in f64 too")
        changed = {source for source, (storage, _) in graph.sources.items() if storage in writes}
        self._program = _program(results, changed, graph, workspace, gpu)
        sources = [(source, *graph.sources[source]) for source in self._program.sources]
        self._sources = [(n, storage, source.count, layout) for n, (source, storage, layout) in enumerate(sources)]
        self._varying = [
            self._sources[n] for n, (source, _, _) in enumerate(sources) if source not in self._program.steady
        ]
        for source, storage, _ in sources:
            storage.watched |= source in self._program.steady
        self._storages = [(blob, blob.data_storage, blob.diff_storage) for blob in graph.touched]

        carried = {storage for _, storage, _ in sources}  # the next run reads these, so they must be stored
        self._writes = {storage: (result, write) for result, (storage, write) in enumerate(writes.items(), self._shown)}
        self._always = {s: write.layout for s, write in writes.items() if write.role is Role.RESULT or s in carried}
        self._by_serial = {storage.serial: storage for storage in writes}
        self._for_readers: dict[Storage, tuple[Layout, int]] = {}
        """What else is stored: in which layout, and for how many passes it has gone unread."""
        self._requests: dict[int, Layout] = {}
        self._earlier_requests: set[int] = set()
        self._replay: Callable[[], Replay | None]  # weak, so that old weights go when its blobs move on
        self._clock: int | None
        self._choose_plan()

    def still_applies(self) -> bool:
        return all(blob.data_storage is data and blob.diff_storage is diff for blob, data, diff in self._storages)

    def run(self) -> None:
        if self._requests or self._earlier_requests or self._for_readers:
            self._follow_readers()
        # Usually nobody has touched the weights or the pending blobs, and the last run's record only needs amending.
        clock, replay = Storage.clock, self._replay()
        quiet = replay is not None and clock == self._clock
        if replay is not None and quiet:
            inputs, edition = self._read(self._varying, replay.inputs.copy()), replay.edition
        else:
            inputs, edition = self._read_all(), object()
        for storage in self._overwritten:
            storage.discard()
        outputs = self._plan.run(inputs, edition, self._receivers) if self._stored or self._shown else []
        if self._checks:
            self._inspect(outputs)

        for blob, shape in self._shapes:
            blob.shape = shape
        watched = []
        for storage, number in self._stored:
            if storage.replace(outputs[number]):
                watched.append(storage)
        if self._pending:
            if replay is None:
                replay = Replay(self._program, self._pending_results, self._requests)
                self._replay = weakref.ref(replay)
            replay.record(inputs, edition)
            if not quiet:
                watched += [storage for storage in self._pending if storage.replace(replay)]
        self._clock = clock
        if watched:
            _compute_together((storage, None) for storage in watched)
            for storage in watched:
                storage.refresh(self._writes[storage][1].tensor.count)

    def profile(self, repeats: int) -> list[StepTime]:
        return self._plan.profile(self._read_all(), repeats)

    def _read_all(self) -> list[Value]:
        return self._read(self._sources, [None] * len(self._sources))

    def _read(self, sources: Sequence[_Source], values: list[Any]) -> list[Value]:
        if pending := [(storage, layout) for _, storage, _, layout in sources if storage.pending]:
            _compute_together(pending)
        for number, storage, count, layout in sources:
            values[number] = storage.value(count, layout)
        return values

    def _inspect(self, outputs: Sequence[Value]) -> None:
        for (tensor, inspect, place), value in zip(self._checks, outputs, strict=False):
            try:
                inspect(value.memory.shaped(tensor.shape, self._double))
            except CaffeError:
                with blaming(place):
                    raise

    def _follow_readers(self) -> None:
        """Store what was read after both of the last two runs, until the reading stops."""
        before = set(self._for_readers)
        aged = {s: (layout, 0 if s.was_read else unread + 1) for s, (layout, unread) in self._for_readers.items()}
        self._for_readers = {storage: entry for storage, entry in aged.items() if entry[1] < _PASSES_UNREAD}
        for serial in self._earlier_requests & self._requests.keys():
            self._for_readers[self._by_serial[serial]] = self._requests[serial], 0
        self._earlier_requests = set(self._requests)
        self._requests.clear()
        if before != self._for_readers.keys():
            self._choose_plan()

    def _choose_plan(self) -> None:
        stored = self._always | {storage: layout for storage, (layout, _) in self._for_readers.items()}
        self._stored = [(s, n) for n, s in enumerate((s for s in self._writes if s in stored), self._shown)]
        large = {storage for storage in stored if self._writes[storage][1].tensor.count >= _LARGE}
        self._overwritten = [] if self._shown else [*large - {storage for _, storage, _, _ in self._sources}]
        self._pending = [storage for storage in self._writes if storage not in stored]
        self._pending_results = {s.serial: (self._writes[s][0], self._writes[s][1].role) for s in self._pending}
        request = self._program.request
        shown = map(partial(request, layout=None), range(self._shown))
        self._plan = self._program.plan((*shown, *(request(self._writes[s][0], stored[s]) for s, _ in self._stored)))
        self._replay, self._clock = lambda: None, None
        for storage in self._writes:
            storage.watched |= storage not in stored


def _program(
    results: Sequence[Tensor], changed: Collection[Tensor], graph: Graph, workspace: Workspace, gpu: str | None
) -> Program:
    if gpu is None:
        return cpu.Program(results, changed, graph.parts, workspace)
    from caffelite.engine.gpu import Program  # which imports PyTorch

    return Program(results, changed, graph.parts, gpu, workspace.double)


def _compute_together(wanted: Iterable[tuple[Storage, Layout]]) -> None:
    """Have each replay that stands in any of these storages compute all of its share in one run."""
    shares: dict[Replay, list[tuple[int, Layout]]] = {}
    for storage, layout in wanted:
        if isinstance(replay := storage.pending, Replay):
            shares.setdefault(replay, []).append((storage.serial, layout))
    for replay, share in shares.items():
        replay.compute(share)


Action = Traced | Callable[[], None]


def schedule(actions: Iterable[Action], workspace: Workspace) -> list[Callable[[], None]]:
    """Functions to call in turn: each stretch of traced actions becomes one Pass between the Python ones."""
    calls: list[Callable[[], None]] = []
    for traced, stretch in groupby(actions, lambda action: isinstance(action, Traced)):
        parts: list[Any] = list(stretch)
        calls += [Pass(parts, workspace)] if traced else parts
    return calls
