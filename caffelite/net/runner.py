"""Running a net's passes, each of which is scheduled once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from caffelite import device
from caffelite.engine import Action, Blob, Graph, Traced, Workspace, schedule
from caffelite.engine.recent import Recent
from caffelite.net import debug_info
from caffelite.net.hooks import NO_HOOKS
from caffelite.net.segments import Segments
from caffelite.net.site import BackwardStep, Site, Version
from caffelite.net.wiring import Wiring

_FUSED_AT_ONCE = 4  # passes of several segments. A script that has more is probably going through the layers
_RUNS_BEFORE_FUSING = 32
_CUT = Traced("cut", "", Graph.cut)

Calls = list[Callable[[], None]]
Compose = Callable[[int, int, Sequence[Blob]], list[Action]]
"""The actions for the layers from one number to another, which store these blobs."""


class Run(NamedTuple):
    """A pass, and the in-place chains that it leaves finished or half done."""

    calls: Calls
    overwritten: frozenset[Version]
    intact: frozenset[Version]


class _Provisional:
    """A partial pass that runs as the segments which it shares with others, until it has earned a trace of its own."""

    def __init__(self, segments: Calls, fuse: Callable[[], Calls]) -> None:
        self._calls, self._fuse = segments, fuse
        self._runs_left: int | None = _RUNS_BEFORE_FUSING

    def __call__(self) -> None:
        # On a GPU, the layout in which a blob is stored may change how it is read.
        if self._runs_left is not None:
            self._runs_left -= 1
            if self._runs_left < 0 or device.current_gpu():
                self._calls, self._runs_left = self._fuse(), None
        for call in self._calls:
            call()


class Runner:
    def __init__(self, wiring: Wiring, segments: Segments, workspace: Workspace) -> None:
        self.wiring, self._segments, self.workspace = wiring, segments, workspace
        debugs = wiring.definition.param.debug_info
        self.forward_hooks, self.backward_hooks = debug_info.hooks(wiring) if debugs else (NO_HOOKS, NO_HOOKS)
        self._latest_forward: tuple[object, Run]
        """The last forward pass with its key, which spares a net that repeats it the search."""
        self._reshaping: Run | None
        self.forget_runs()
        wiring.after_extending(self.forget_runs)
        self._intact: frozenset[Version] = frozenset()
        """The versions whose in-place successor has not run since they were written."""

    def forward(self, first: int, last: int | None, *wanted: Blob) -> None:
        key = first, last, wanted, self.forward_hooks
        latest, run = self._latest_forward
        if key != latest:
            run = self._runs.find(key) or self._runs.keep(key, self._forward(first, last, wanted))
            self._latest_forward = key, run
        self.run(run)

    def backward(self, first: int, last: int | None, *wanted: Blob, step: BackwardStep = Site.backward) -> None:
        key = first, last, wanted, self._intact, self.backward_hooks, step
        self.run(self._runs.find(key) or self._runs.keep(key, self._backward(first, last, wanted, step)))

    def reshape(self) -> None:
        """Give every blob its shape, and compute nothing."""
        if self._reshaping is None:
            self._reshaping = self.prepare(action for site in self.wiring.sites for action in site.reshaping())
        self.run(self._reshaping)

    def prepare(self, actions: Iterable[Action], sites: Sequence[Site] = ()) -> Run:
        """Schedule actions, among which are the forward steps of `sites`."""
        return _run_of(schedule(actions, self.workspace), sites)

    def run(self, run: Run) -> None:
        for call in run.calls:
            call()
        if self._intact or run.intact:
            self._intact = self._intact - run.overwritten | run.intact

    def forget_runs(self) -> None:
        """Trace every pass anew, for a layer has changed."""
        self._latest_forward = None, self.prepare([])
        self._runs: Recent[tuple[object, ...], Run] = Recent(4 * len(self.wiring.sites) + 8)
        self._shared: Recent[tuple[object, ...], Calls] = Recent(4 * len(self.wiring.sites) + 8)
        """The segments of provisional passes."""
        self._reshaping = None
        self._fused = 0

    def _forward(self, first: int, last: int | None, wanted: Sequence[Blob]) -> Run:
        hooks, segments = self.forward_hooks, self._segments
        compose = partial(self.wiring.forward, hooks=hooks)
        calls = self._calls(compose, segments.of(first, last), wanted, segments.outputs, lambda segment: hooks)
        return _run_of(calls, self.wiring.between(first, last))

    def _backward(self, first: int, last: int | None, wanted: Sequence[Blob], step: BackwardStep) -> Run:
        hooks, segments, intact = self.backward_hooks, self._segments, self._intact

        def kind(segment: range) -> Hashable:
            return hooks, step, intact and intact.intersection(segments.versions(segment))

        compose = partial(self.wiring.backward, intact=intact, hooks=hooks, step=step)
        return _run_of(self._calls(compose, segments.of(first, last)[::-1], wanted, segments.inputs, kind))

    def _calls(
        self,
        compose: Compose,
        segments: Sequence[range],
        wanted: Sequence[Blob],
        handed_on: Callable[[range], Sequence[Blob]],
        kind: Callable[[range], Hashable],
    ) -> Calls:
        """A pass through these segments. One that runs alone stores what it has `handed_on` to the next.

        Passes share a segment if they find it of the same `kind`.
        """
        fuse = partial(_fused, compose, segments, wanted, self.workspace)
        self._fused += len(segments) > 1
        if len(segments) == 1 or self._fused <= _FUSED_AT_ONCE:
            return fuse()
        calls: Calls = []
        for segment in segments:
            key = segment, kind(segment)
            if (shared := self._shared.find(key)) is None:
                shared = self._shared.keep(key, _fused(compose, [segment], handed_on(segment), self.workspace))
            calls += shared
        return [_Provisional(calls, fuse)]


def _fused(compose: Compose, segments: Sequence[range], wanted: Sequence[Blob], workspace: Workspace) -> Calls:
    """One pass that rounds as these segments would, one after the other."""
    actions = [action for segment in segments for action in (_CUT, *compose(segment.start, segment.stop - 1, wanted))]
    return schedule(actions[1:], workspace)


def _run_of(calls: Calls, sites: Sequence[Site] = ()) -> Run:
    """Among the calls are the forward steps of `sites`."""
    overwritten = frozenset([version for site in sites for version in site.overwrites])
    intact = frozenset([top for site in sites for top in site.tops if top.kept is not None]) - overwritten
    return Run(calls, overwritten, intact)
