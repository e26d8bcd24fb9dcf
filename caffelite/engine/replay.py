"""Values that a pass did not store, computed again when somebody reads them."""

from collections.abc import Iterable, Mapping

from caffelite.engine.backend import Inputs, Program
from caffelite.engine.graph import Role
from caffelite.engine.memory import Layout, Value
from caffelite.engine.storage import Storage


class Replay:
    """A run of a program, as the values that it read. It stands in the storages that the run left pending.

    Any number of threads may read it at once. At worst, they compute a value twice.
    """

    __slots__ = ("__weakref__", "_computed", "_looks", "_outputs", "_program", "_ready", "_requests", "_used", "inputs")

    def __init__(
        self, program: Program, outputs: Mapping[int, tuple[int, Role]], requests: dict[int, Layout], inputs: Inputs
    ) -> None:
        """`outputs` gives each pending storage's result in the program. What is read gets noted in `requests`."""
        self._program, self._outputs, self._requests = program, outputs, requests
        self.inputs = inputs
        self._used = False
        self._looks = 0
        """How often a reader has asked for something that was not ready."""
        self._computed: set[int] = set()
        self._ready: dict[int, Value] = {}
        """What is computed, until its storage takes it."""

    def amend(self, inputs: Inputs) -> bool:
        """Stand for a later run, which spares the pass a visit to each storage. Once it is read, it refuses."""
        if self._used:
            return False
        self.inputs = inputs
        return True

    def resolve(self, storage: int, layout: Layout) -> Value:
        self._requests[storage] = layout
        value = self._ready.pop(storage, None)
        if value is None:
            # A script that looks at a second blob is probably going through them all: one more run serves it.
            role = self._outputs[storage][1]
            wanted: dict[int, Layout] = {storage: layout}
            self._looks += 1
            if self._looks > 1 and role is not Role.HIDDEN:
                alike = [other for other, (_, its) in self._outputs.items() if its is role and other != storage]
                wanted |= {other: None for other in alike if other not in self._computed}
            values = self._compute(wanted)
            value = values.pop(storage)
            self._ready |= values
        return value

    def prepare(self, wanted: Mapping[int, Layout]) -> None:
        """Get several storages' values ready in one run."""
        if missing := {storage: layout for storage, layout in wanted.items() if storage not in self._ready}:
            self._ready |= self._compute(missing)

    def _compute(self, wanted: Mapping[int, Layout]) -> dict[int, Value]:
        self._used = True
        requests = [self._program.request(self._outputs[serial][0], bool(layout)) for serial, layout in wanted.items()]
        values = self._program.plan(tuple(requests)).run(self.inputs)
        self._computed.update(wanted)
        return dict(zip(wanted, values, strict=True))


def prepare_together(wanted: Iterable[tuple[Storage, Layout]]) -> None:
    """Have each replay that stands in any of these storages compute all of its share in one run."""
    shares: dict[Replay, dict[int, Layout]] = {}
    for storage, layout in wanted:
        if isinstance(replay := storage.pending, Replay):
            shares.setdefault(replay, {})[storage.serial] = layout
    for replay, share in shares.items():
        replay.prepare(share)
