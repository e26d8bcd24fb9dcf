"""The programs that an iteration runs.

A small net's iteration is one pass, which makes new weights and history beside the old. A large net is trained *in
place*, with as many copies of its weights as Caffe has. Its batches add up their gradients in one array. The update
is then a pass of its own, which writes the new history over the old, and the new weights over the gradients. The old
weights stay whole, for other threads and for the blobs that are pending, until the next gradients take their memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from caffelite import device
from caffelite.engine import Action, Array, Blob, Graph, Traced
from caffelite.net import Net, debug_info
from caffelite.net.runner import Run
from caffelite.net.wiring import Wiring
from caffelite.solvers.averaging import Averaging
from caffelite.solvers.ranks import Ranks

MANY_WEIGHTS = 1 << 22
"""With fewer, their copies take less memory than Python does, and a single pass is quicker."""


class Passes:
    def __init__(
        self, net: Net, ranks: Ranks, update: Traced, history: Sequence[Blob], see_loss: Callable[[str, Array], None]
    ) -> None:
        """`see_loss` gets each loss layer's place and weighted loss. If it raises, no update is made."""
        self._wiring, self._runner, self._update, self._see_loss = net.wiring, net.runner, update, see_loss
        self._averaging = Averaging(net.wiring.parameters, ranks) if ranks.count > 1 else None
        self._learned = [parameter.blob for parameter in net.wiring.parameters if parameter.spec.lr_mult]
        self._large = sum(blob.count for blob in self._learned) >= MANY_WEIGHTS
        self._update_alone = net.runner.prepare([*self._saving_memory(True, history), update])
        self._batches: dict[tuple[object, ...], Run] = {}

    @property
    def in_place(self) -> bool:
        """If so, `update` cannot be undone, and must not be interrupted."""
        return self._large and not device.current_gpu()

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

    def batch(self, *, clear: bool, last: bool, update: bool, debug: bool) -> None:
        """One batch, forward and backward. It may `clear` the gradients first, and `update` the weights afterwards."""
        choices = clear, last, update, debug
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
        saving = self._saving_memory(bool(gradients))
        stretches = groupby(actions, lambda action: isinstance(action, Traced))
        return [action for traced, stretch in stretches for action in (*saving * traced, *stretch)]

    def _saving_memory(self, gradients: bool, history: Sequence[Blob] = ()) -> list[Traced]:
        """What a pass begins with if it may write over the `gradients`, or over this `history`."""
        learned = self._learned

        def trace(graph: Graph) -> None:
            if not device.current_gpu():
                expendable = [blob.diff_storage for blob in learned if gradients] + [b.data_storage for b in history]
                graph.save_memory([blob.data_storage for blob in learned], expendable)

        return [Traced("memory", "", trace)] * self._large


def _trace_loss(wiring: Wiring, see_loss: Callable[[str, Array], None], graph: Graph) -> None:
    for site, loss in wiring.weighted_losses(graph):
        graph.check(loss, partial(see_loss, site.place))
