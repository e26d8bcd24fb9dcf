"""The programs that an iteration runs."""

from collections.abc import Callable
from functools import partial

from caffelite.engine import Action, Array, Graph, Traced
from caffelite.net import Net, debug_info
from caffelite.net.runner import Run
from caffelite.net.wiring import Wiring
from caffelite.solvers.averaging import Averaging
from caffelite.solvers.ranks import Ranks


class Passes:
    def __init__(self, net: Net, ranks: Ranks, update: Traced, see_loss: Callable[[str, Array], None]) -> None:
        """`see_loss` gets each loss layer's place and weighted loss. If it raises, no update is made."""
        self._wiring, self._runner, self._update, self._see_loss = net.wiring, net.runner, update, see_loss
        self._averaging = Averaging(net.wiring.parameters, ranks) if ranks.count > 1 else None
        self._update_alone = net.runner.prepare([update])
        self._batches: dict[tuple[object, ...], Run] = {}

    def begin(self) -> None:
        """Start an iteration."""
        if self._averaging:
            self._averaging.begin()

    def abandon(self) -> None:
        """Leave the iteration wherever it is, and no other rank waiting."""
        if self._averaging:
            self._averaging.abandon()

    def update(self) -> None:
        self._runner.run(self._update_alone)

    def batch(self, *, first: bool, last: bool, fused: bool, debug: bool) -> None:
        """One batch, forward and backward. If `fused`, the first clears the gradients and the last applies them."""
        choices = fused and first, last, fused and last, debug
        key = *choices, self._runner.forward_hooks, self._runner.backward_hooks
        if key not in self._batches:
            self._batches[key] = self._runner.prepare(self._actions(*choices), self._wiring.sites)
        self._runner.run(self._batches[key])

    def _actions(self, clear: bool, last: bool, update: bool, debug: bool) -> list[Action]:
        wiring, forward, backward = self._wiring, self._runner.forward_hooks, self._runner.backward_hooks
        if debug and not wiring.definition.param.debug_info:
            forward_lines, backward_lines = debug_info.hooks(wiring)
            forward, backward = forward_lines + forward, backward_lines + backward
        actions = [*wiring.forward(hooks=forward), Traced("loss", "", partial(_trace_loss, wiring, self._see_loss))]
        if clear:
            actions.append(Traced("clear", "", wiring.clear_diffs))
        averaging = self._averaging if last else None
        gradients = [] if update or averaging else [parameter.blob for parameter in wiring.parameters]
        actions += wiring.backward(wanted=gradients, hooks=backward)
        if averaging:
            actions += averaging.actions
        if update:
            actions.append(self._update)
        return actions


def _trace_loss(wiring: Wiring, see_loss: Callable[[str, Array], None], graph: Graph) -> None:
    for site, loss in wiring.weighted_losses(graph):
        graph.check(loss, partial(see_loss, site.place))
