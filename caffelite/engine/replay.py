"""Values that a pass did not store, computed again when somebody reads them."""

from collections.abc import Iterable, Mapping

from caffelite.engine.backend import Program, Request
from caffelite.engine.graph import Role
from caffelite.engine.memory import Layout, Value


class Replay:
    """A program's latest run, as the values that it read. It stands in the storages that the run left pending."""

    __slots__ = ("__weakref__", "_outputs", "_program", "_reads", "_ready", "_requests", "edition", "inputs")

    def __init__(self, program: Program, outputs: Mapping[int, tuple[int, Role]], requests: dict[int, Layout]) -> None:
        """`outputs` gives each pending storage's result in the program. What is read gets noted in `requests`."""
        self._program, self._outputs, self._requests = program, outputs, requests

    def record(self, inputs: list[Value], edition: object) -> None:
        self.inputs, self.edition, self._reads = inputs, edition, 0
        self._ready: dict[int, Value | None] = {}

    def resolve(self, storage: int, layout: Layout) -> Value:
        self._requests[storage] = layout
        if storage not in self._ready:
            self._reads += 1
            role = self._outputs[storage][1]
            # A script that looks at a second blob is probably going through them all: one more run serves it.
            alike = [other for other, (_, its) in self._outputs.items() if its is role is not Role.HIDDEN]
            self.compute(
                [(storage, layout), *((other, None) for other in alike if self._reads > 1 and other != storage)]
            )
        value, self._ready[storage] = self._ready[storage], None
        assert value is not None
        return value

    def compute(self, wanted: Iterable[tuple[int, Layout]]) -> None:
        """Get several storages' values ready in one run."""
        missing = {storage: layout for storage, layout in wanted if storage not in self._ready}
        requests = [self._request(storage, layout) for storage, layout in missing.items()]
        if requests:
            self._ready.update(
                zip(missing, self._program.plan(tuple(requests)).run(self.inputs, self.edition), strict=True)
            )

    def _request(self, storage: int, layout: Layout) -> Request:
        return self._program.request(self._outputs[storage][0], layout)
