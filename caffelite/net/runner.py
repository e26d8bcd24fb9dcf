"""Running a net's passes, each of which is scheduled once."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from caffelite.engine import Action, Blob, Workspace, schedule
from caffelite.engine.recent import Recent
from caffelite.net import debug_info
from caffelite.net.hooks import NO_HOOKS
from caffelite.net.site import Site, Version
from caffelite.net.wiring import Wiring


class Run(NamedTuple):
    """A pass, and the in-place chains that it leaves finished or half done."""

    calls: list[Callable[[], None]]
    overwritten: frozenset[Version]
    intact: frozenset[Version]


class Runner:
    def __init__(self, wiring: Wiring, workspace: Workspace) -> None:
        self.wiring, self.workspace = wiring, workspace
        debugs = wiring.definition.param.debug_info
        self.forward_hooks, self.backward_hooks = debug_info.hooks(wiring) if debugs else (NO_HOOKS, NO_HOOKS)
        self._latest_forward: tuple[object, Run]
        """The last forward pass with its key, which spares a net that repeats it the search."""
        self.forget_runs()
        wiring.after_extending(self.forget_runs)
        self._intact: frozenset[Version] = frozenset()
        """The versions whose in-place successor has not run since they were written."""

    def forward(self, first: int, last: int | None, *wanted: Blob) -> None:
        key = first, last, wanted, self.forward_hooks
        latest, run = self._latest_forward
        if key != latest:
            run = self._runs.find(key) or self._runs.keep(
                key, self.prepare(self.wiring.forward(*key), self.wiring.between(first, last))
            )
            self._latest_forward = key, run
        self.run(run)

    def backward(self, first: int, last: int | None, *wanted: Blob) -> None:
        key = first, last, wanted, self._intact, self.backward_hooks
        self.run(self._runs.find(key) or self._runs.keep(key, self.prepare(self.wiring.backward(*key))))

    def prepare(self, actions: Iterable[Action], sites: Sequence[Site] = ()) -> Run:
        """Schedule actions, among which are the forward steps of `sites`."""
        overwritten = frozenset(version for site in sites for version in site.overwrites)
        intact = frozenset(top for site in sites for top in site.tops if top.kept is not None) - overwritten
        return Run(schedule(actions, self.workspace), overwritten, intact)

    def run(self, run: Run) -> None:
        for call in run.calls:
            call()
        if self._intact or run.intact:
            self._intact = self._intact - run.overwritten | run.intact

    def forget_runs(self) -> None:
        """Trace every pass anew, for a layer has changed."""
        self._latest_forward = None, self.prepare([])
        self._runs: Recent[tuple[object, ...], Run] = Recent(4 * len(self.wiring.sites) + 8)
