"""Running a program on blobs: read its sources, compute, and commit its results."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from caffelite.engine.backend import Inputs, Program, StepTime
from caffelite.engine.demand import Demand
from caffelite.engine.extents import Extents
from caffelite.engine.footprint import Footprint, Input
from caffelite.engine.graph import Role
from caffelite.engine.memory import Layout, Value
from caffelite.engine.replay import Replay, prepare_together
from caffelite.engine.storage import Storage, clock
from caffelite.errors import CaffeError, blaming
from caffelite.ir.dtypes import DType


class _Selection:
    """Which results a run stores and which it leaves pending, with the plan that computes the stored ones."""

    def __init__(self, program: Program, footprint: Footprint, for_readers: Mapping[Storage, Layout]) -> None:
        self.for_readers = for_readers
        outputs = footprint.outputs
        carried = {read.storage for read in footprint.inputs}  # the next run reads these
        layouts = {
            storage: bool(for_readers.get(storage, output.channels_last))
            for storage, output in outputs.items()
            if output.role is Role.RESULT or storage in carried or storage in for_readers
        }
        self.stored = [(storage, n, outputs[storage].shape) for n, storage in enumerate(layouts, footprint.shown)]
        """Each with its place among the plan's results, and its shape."""
        self.pending = [(storage, output.shape) for storage, output in outputs.items() if storage not in layouts]
        large = [storage for storage in layouts if outputs[storage].large and storage not in carried]
        self.evicted = [] if footprint.expendable or (footprint.shown and not footprint.saves_memory) else large
        """These free their last values first, and are replayed if they are read meanwhile.

        That needs inputs that stay whole. And a pass that checks its data must leave all as it was if it refuses.
        """
        self.replayable = {s.serial: (outputs[s].number, outputs[s].role) for s, _ in self.pending}
        self.replayable_evicted = {s.serial: (outputs[s].number, Role.HIDDEN) for s in self.evicted}
        requests = [program.request(number, False) for number in range(footprint.shown)]
        requests += [program.request(outputs[storage].number, layout) for storage, layout in layouts.items()]
        self.plan = program.plan(tuple(requests))
        for storage, _ in self.pending:
            storage.watched = True


class _LastRun(NamedTuple):
    selection: _Selection
    time: int
    """What the storages' clock showed when the run began."""
    replay: weakref.ref[Replay]
    """It is weak, so that old weights go when the pending blobs move on."""


class Binding:
    """A program, with the storages that it reads and writes.

    Its state changes only by single assignments of finished objects, so an exception leaves nothing half made.
    """

    def __init__(self, program: Program, footprint: Footprint, dtype: DType) -> None:
        self._program, self._footprint, self._dtype = program, footprint, dtype
        for read in footprint.steady:
            read.storage.watched = True
        self._demand = Demand(footprint.outputs)
        self._selection = _Selection(program, footprint, {})
        self._last: _LastRun | None = None
        self._version: list[int] = []

    def run(self, extents: Extents) -> None:
        footprint, selection, demand = self._footprint, self._selection, self._demand
        if demand.requests or not demand.idle or selection.for_readers:
            wanted = demand.review()
            if wanted.keys() != selection.for_readers.keys():
                selection = self._selection = _Selection(self._program, footprint, wanted)

        # Usually nobody has touched the weights or the pending blobs, and the last run's replay only needs amending.
        time, last, replay, quiet = clock.now, self._last, None, False
        if last is not None and last.selection is selection:
            replay, quiet = last.replay(), last.time == time
        if replay is not None and quiet:
            values, version, _ = replay.inputs
            values = _read(footprint.varying, values.copy(), extents)
        else:
            values, quiet = self._read_all(extents), False
            version = self._version_of(values)
        for number, storage, shape, _ in footprint.expendable:
            values[number] = None  # type: ignore[call-overload]
            values[number] = storage.surrender(extents.counts[shape])
        inputs = values, version, extents.variables

        if footprint.saves_memory:  # the last replay goes now, and with it the weights before the last update
            self._commit(selection, inputs, (), extents, replay, time, quiet)
            replay, quiet = None, False
        if selection.evicted:
            self._evict(selection, inputs, extents)
        outputs = selection.plan.run(inputs, footprint.receivers) if selection.stored or footprint.shown else []
        if footprint.inspections:
            self._inspect(outputs, extents)
        try:
            self._commit(selection, inputs, outputs, extents, replay, time, quiet)
        except BaseException:  # such as a timeout, which must not leave some blobs new and others old
            self._commit(selection, inputs, outputs, extents, None, time, quiet=False)
            raise

    def profile(self, extents: Extents, repeats: int) -> list[StepTime]:
        return self._selection.plan.profile((self._read_all(extents), object(), extents.variables), repeats)

    def _read_all(self, extents: Extents) -> list[Value]:
        return _read(self._footprint.inputs, [None] * len(self._footprint.inputs), extents)

    def _version_of(self, values: Sequence[Value]) -> object:
        """The last run's token, unless a steady value has changed."""
        serials = [values[read.number].serial for read in self._footprint.steady]
        if serials == (version := self._version):
            return version
        for read in self._footprint.steady:
            values[read.number].steady = True
        self._version = serials
        return serials

    def _evict(self, selection: _Selection, inputs: Inputs, extents: Extents) -> None:
        """Whoever reads these blobs before the run has ended computes their new values."""
        shapes = extents.shapes
        if all(blob.shape == shapes[shape] for blob, shape in self._footprint.shapes):  # or the memory would not fit
            substitute = Replay(self._program, selection.replayable_evicted, {}, inputs)
            for storage in selection.evicted:
                storage.evict(substitute)

    def _inspect(self, outputs: Sequence[Value], extents: Extents) -> None:
        for (shape, inspect, sizes, place), value in zip(self._footprint.inspections, outputs, strict=False):
            try:
                inspect(*extents.shapes[sizes], value.memory.shaped(extents.shapes[shape], self._dtype))
            except CaffeError:
                with blaming(place):
                    raise

    def _commit(
        self,
        selection: _Selection,
        inputs: Inputs,
        outputs: Sequence[Value],
        extents: Extents,
        replay: Replay | None,
        time: int,
        quiet: bool,
    ) -> None:
        """A pass that saves memory commits its pending results first, when it has no `outputs` yet.

        If `quiet`, the last run's `replay` still stands in all pending storages. Doing this twice does no harm.
        """
        _, shapes, counts = extents
        for blob, shape in self._footprint.shapes:
            blob.shape = shapes[shape]
        stale = []
        for storage, number, shape in selection.stored if outputs else ():
            if storage.replace(outputs[number], counts[shape]):
                stale.append(storage)
        if selection.pending and not (outputs and self._footprint.saves_memory):
            if replay is None or not replay.amend(inputs):
                replay, quiet = Replay(self._program, selection.replayable, self._demand.requests, inputs), False
            if not quiet:
                for storage, shape in selection.pending:
                    if storage.replace(replay, counts[shape]):
                        stale.append(storage)
                self._last = _LastRun(selection, time, weakref.ref(replay))
        if stale:
            prepare_together((storage, None) for storage in stale)
            for storage in stale:
                storage.refresh()


def _read(reads: Sequence[Input], values: list[Any], extents: Extents) -> list[Value]:
    """Fill in these inputs' values."""
    _, shapes, counts = extents
    if len(reads) > 1:
        prepare_together([(storage, shapes[n] if last else None) for _, storage, n, last in reads if storage.pending])
    for number, storage, shape, channels_last in reads:
        values[number] = storage.value(counts[shape], shapes[shape] if channels_last else None)
    return values
