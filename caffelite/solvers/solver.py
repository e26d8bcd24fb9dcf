"""The training loop."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import Any, ClassVar, Protocol

import numpy as np

from caffelite import device, rng
from caffelite.encoding import to_native
from caffelite.engine import Array, Traced
from caffelite.errors import DefinitionError, DivergenceError, did_you_mean
from caffelite.files import StrPath
from caffelite.ir.dtypes import F64
from caffelite.jit.threads import uninterrupted
from caffelite.log import logger
from caffelite.net import Net, scores
from caffelite.net.precision import TRAINABLE
from caffelite.proto.caffe_pb2 import LayerState, SolverParameter
from caffelite.solvers import rates, report, snapshots, soundness
from caffelite.solvers.definition import Source, build_nets, load_definition
from caffelite.solvers.passes import Passes
from caffelite.solvers.ranks import current_ranks
from caffelite.solvers.state import TrainingState
from caffelite.solvers.stopping import Stopping
from caffelite.solvers.update import Rule, Update

_registry: dict[str, type[Solver]] = {}
_DIVERGENCE_ADVICE = "Try a lower base_lr or clip_gradients, or set stop_on_divergence: false to go on regardless."


class Callback(Protocol):
    def on_start(self) -> object: ...
    def on_gradients_ready(self) -> object: ...


class Solver(TrainingState):
    """Trains a net as a solver definition says, which is a prototxt's path, its text or a SolverParameter.

    A subclass gives the `rule`. It is traced into one engine pass with the net's forward and backward passes.
    In an MPI job, the solvers of all ranks train one net together, and must all be built, stepped and restored alike.
    """

    type: ClassVar[str]
    rule: Rule
    histories: ClassVar[int] = 1
    """How many tensors the rule keeps for each parameter."""

    def __init_subclass__(cls, type: str = "") -> None:
        if type:
            cls.type, _registry[type] = type, cls

    def __init__(self, source: Source, *, precision: str = "f32") -> None:
        if precision not in TRAINABLE:
            raise DefinitionError(f"Training is in f32 or f64, not '{precision}'. Fewer bits are for a trained net.")
        self.param = param = load_definition(source)
        if param.HasField("solver_mode") and param.solver_mode == SolverParameter.GPU:
            if param.HasField("device_id"):
                device.set_device(param.device_id)
            elif listed := param.rank_device_id:
                device.set_device(listed[device.solver_rank() % len(listed)])
            device.set_mode_gpu()
        self.check()
        ranks = current_ranks()
        if param.random_seed >= 0:
            rng.set_random_seed(param.random_seed)
        elif ranks.count > 1:  # they must shuffle alike
            rng.set_random_seed(ranks.from_first(rng.new_key))
        net, test_nets = build_nets(param, ranks, precision)
        me = weakref.proxy(self)  # for the parts that call back, so that a dropped solver frees its memory at once
        self._update = Update(param, lambda *tensors: me.rule(*tensors), self.histories)
        super().__init__(param, ranks, net, test_nets, self._update.history)
        self.broadcast_weights()
        if param.snapshot:
            snapshots.check_writable(self)
        self.after_iteration: list[Callable[[], None]] = []
        """Functions to call after each iteration."""
        self._follow_parameters()
        self.net.wiring.after_extending(self._follow_parameters)
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._lock, self._update_lock = self.net.wiring.lock, self.net.wiring.update_lock
        self._others_states: list[LayerState] = []
        self._stopping = Stopping()
        self._wants_snapshot = self._stopped = False
        self._unchecked = ranks.rank == 0
        self._loss = 0.0  # summed over the batches of the iteration that is under way
        self._losses = deque[float](maxlen=param.average_loss)
        self._display = report.Display(self.iter)

    def __repr__(self) -> str:
        return f"<{self.type} solver of {self.net.name!r} at iteration {self.iter} of {self.param.max_iter}>"

    @property
    def loss(self) -> float:
        """The mean loss of the last `average_loss` iterations of the latest `step`."""
        losses = list(self._losses)  # at once, as another thread may be training
        return fmean(losses) if losses else math.nan

    def step(self, iterations: int) -> None:
        """Train for this many iterations, with the tests, log lines and snapshots that fall due."""
        ranks, stopping = self.ranks, self._stopping
        with self._lock:
            self._losses.clear()
            if iterations > 0 and self._unchecked:  # only now, as scripts set weights after they have made the solver
                self._unchecked = False
                soundness.warn_if_unsound(self.net.wiring)
        with ranks.ending_together():
            for _ in range(int(iterations)):
                with self._lock:
                    if not self._step():
                        break
            with self._lock:
                self._stopped, stopping.wanted = ranks.any(stopping.wanted), False
                self._gather_states()

    def apply_update(self) -> None:
        """Finish an iteration with whatever gradients the parameters' diffs hold."""
        with self._lock:
            self._advance(self._passes.update)

    def add_callback(
        self, on_start: Callable[[], object] | Callback, on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Add two functions, or an object with methods of these names, to call in every iteration.

        The second sees the gradients before they are applied, and may change them.
        """
        both: Any = on_start
        self._callbacks.append(
            (both, on_gradients_ready) if on_gradients_ready else (both.on_start, both.on_gradients_ready)
        )

    def share_weights(self, net: Net) -> None:
        """Make another net use the train net's very weights."""
        net.share_with(self.net)

    def request_stop(self) -> None:
        """End `step` or `solve` after this iteration. This is safe in a callback, a signal handler or a thread."""
        self._stopping.wanted = True

    def interrupt(self) -> None:
        """For a signal handler: like `request_stop`, but give up a test or a slow iteration that is under way."""
        self._stopping.interrupt()

    def request_snapshot(self) -> None:
        """Take a snapshot after this iteration. This is safe wherever `request_stop` is."""
        self._wants_snapshot = True

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to `max_iter`, and end with a snapshot and a test."""
        param = self.param
        if param.snapshot_after_train:
            snapshots.check_writable(self)
        logger.info(f"Solving {self.net.name}")
        logger.info(f"Learning Rate Policy: {param.lr_policy}")
        if resume_file:
            self.restore(resume_file)
        self._display = report.Display(self.iter)
        self.step(param.max_iter - self.iter)
        if param.snapshot_after_train and not self._is_due(param.snapshot):
            self.snapshot()
        if self._stopped:
            logger.info("Optimization stopped early.")
            return
        if self._is_due(param.display):
            self._losses.append(scores.evaluate(self.net, 1)[0])
            logger.info(f"Iteration {self.iter}, loss = {self.loss:g}")
        if self._is_due(param.test_interval):
            self.test_all()
        self._stopping.wanted = False  # one that came during the last test has nothing left to stop
        logger.info("Optimization Done.")

    def test(self, number: int = 0) -> scores.Scores:
        """Log and return the mean of each output of a test net over its `test_iter` batches.

        For a DetectionEvaluate layer's output, that is the mean average precision.
        """
        logger.info(f"Iteration {self.iter}, Testing net (#{number})")
        param, net, stopping = self.param, self.test_nets[number], self._stopping
        rankings = scores.rankings(net, param.ap_version, by_shape=param.eval_type == "detection")
        result = stopping.attempt(lambda: scores.evaluate(net, param.test_iter[number], stopping.check, rankings))
        if not result:
            logger.info("Test interrupted.")
            return {}
        loss, means = result
        if param.test_compute_loss:
            logger.info(f"Test loss: {loss:g}")
        if param.show_per_class_result:
            report.classes(rankings.values())
        report.outputs("Test", net, means)
        return means

    def test_all(self) -> None:
        for number in range(len(self.test_nets)):
            self.test(number)

    def snapshot(self) -> str:
        """Write `{snapshot_prefix}_iter_{iter}.caffemodel` and `.solverstate`. Returns the caffemodel's path.

        Ranks other than the first write nothing, and need not call it.
        """
        self._wants_snapshot = False
        with self._lock, self._update_lock:
            for parameter in self.net.wiring.parameters:
                if self.param.stop_on_divergence and not np.isfinite(parameter.blob.peek()).all():
                    raise DivergenceError(
                        f"Training diverged before iteration {self.iter}: the weights of layer '{parameter.owner}' "
                        f"are not finite, so no snapshot was written. {_DIVERGENCE_ADVICE}"
                    )
            return to_native(snapshots.save(self, self._others_states))

    def restore(self, path: StrPath) -> None:
        """Go on from a solverstate: its weights, history, iteration, place in the data and random numbers."""
        with self._lock, self.ranks.ending_together():
            snapshots.restore(self, path)
            self._gather_states()
        self._display = report.Display(self.iter)

    def check(self) -> None:
        """Raise if the definition does not suit the rule."""

    def rule_rate(self) -> float:
        """The rate that the rule gets in this iteration. A rule whose correction changes over time puts it in here."""
        return self.lr

    def _follow_parameters(self) -> None:
        """Prepare to train the parameters that the net has now. Loading weights can add some."""
        self._update.cover(self.net.wiring.parameters)
        if self.net.precision == "f64":
            for blob in self._update.rate, self._update.momentum_correction, *self.history:
                blob.data_storage.promote(F64)
        me = weakref.proxy(self)
        update = Traced("update", "", self._update.trace, lambda: me._set_rate())
        self._passes = Passes(self.net, self.ranks, update, self.history, lambda *loss: me._add_loss(*loss))

    @property
    def _updates_late(self) -> bool:
        """Whether the update waits until no rank can give the iteration up: it is in place, or needs their losses."""
        return self._passes.in_place or self.param.lr_policy == "plateau"

    def _update_late(self) -> None:
        if self.param.lr_policy == "plateau":
            losses = self.ranks.gather(self._losses[-1])
            loss = self.ranks.from_first(lambda: sum(losses) / len(losses))
            self.plateau = self.plateau.after(self.iter, loss, self.param.average_loss)
        self.apply_update()

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _gather_states(self) -> None:
        """Tell the first rank where the others' layers are, so that it can take a snapshot alone."""
        if self.ranks.count > 1:
            _, *others = self.ranks.gather(snapshots.layer_states(self) if self.ranks.rank else []) or [[]]
            self._others_states = [state for states in others for state in states]

    def _step(self) -> bool:
        """One iteration, with what falls due around it. False if it is time to stop instead."""
        param, ranks, stopping = self.param, self.ranks, self._stopping
        tests = self._is_due(param.test_interval) and (self.iter or param.test_initialization)
        if tests and not stopping.wanted:
            self.test_all()
        self._passes.begin()
        update = self._update_late if self._updates_late else None
        if ranks.any(stopping.wanted) or not stopping.iterate(self, self._iterate, self._passes.abandon, update):
            return False
        if ranks.any(self._wants_snapshot or self._is_due(param.snapshot)):
            self._gather_states()
            self.snapshot()
        for function in self.after_iteration:
            function()
        return True

    def _iterate(self) -> None:
        """All of an iteration but a late update.

        Unless a callback has to see the gradients, clearing and applying them is part of the batches' passes.
        """
        param, watched, displays = self.param, bool(self._callbacks), self._is_due(self.param.display)
        late, debug = self._updates_late, displays and param.debug_info
        fused = not watched and not late
        if watched:
            self.net.clear_param_diffs()
        for on_start, _ in self._callbacks:
            on_start()
        self._loss = 0.0
        for batch in range(param.iter_size):
            first, last = batch == 0, batch == param.iter_size - 1
            self._passes.batch(clear=first and not watched, last=last, update=last and fused, debug=debug)
        self._losses.append(self._loss / param.iter_size)
        if displays:
            self._display.show(self, self.loss)
        if fused:
            self._advance()
            return
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        if not late:
            self.apply_update()

    def _advance(self, update: Callable[[], None] = lambda: None) -> None:
        """Make the update, unless the last batch has, and count and log it."""
        steps_down = self.steps_down
        lines = report.rate_lines(self, steps_down, displayed=self._is_due(self.param.display))

        def advance() -> None:
            with self._update_lock:
                update()
                if steps_down != self.current_step:
                    self.plateau = self.plateau._replace(last_event=self.iter)
                self.iter, self.current_step = self.iter + 1, steps_down

        if self._updates_late:
            uninterrupted(advance)
        else:
            advance()
        report.update(lines, self._update.norm, self.param.clip_gradients)

    def _set_rate(self) -> None:
        self._update.rate.assign(self.rule_rate())
        if self.param.warmup_iter:
            self._update.momentum_correction.assign(rates.momentum_correction(self.param, self.iter))

    def _add_loss(self, place: str, value: Array) -> None:
        loss = value.item()
        if not math.isfinite(loss) and self.param.stop_on_divergence:
            raise DivergenceError(
                f"{place}: training diverged: the loss is {loss} at iteration {self.iter}. {_DIVERGENCE_ADVICE}"
            )
        self._loss += loss


def get_solver(source: Source, *, precision: str = "f32") -> Solver:
    """A solver of the `type` that its definition names."""
    param = load_definition(source)
    if param.type not in _registry:
        hint = did_you_mean(param.type, _registry) or f" The known types are: {', '.join(_registry)}."
        raise DefinitionError(f"Unknown solver type: {param.type}.{hint}")
    return _registry[param.type](param, precision=precision)
