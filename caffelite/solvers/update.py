"""From gradients to new weights, as a traced part of a pass."""

from collections.abc import Callable, Iterable, Sequence

from caffelite.engine import Array, Blob, Graph, Tensor, sign, sqrt, where
from caffelite.net.parameters import Parameter
from caffelite.proto.caffe_pb2 import SolverParameter

Rule = Callable[..., Sequence[Tensor]]
"""From a gradient, a rate and each history, to the step and each new history."""


class Update:
    """All that the rules have in common: clipping, averaging over `iter_size`, weight decay and keeping history."""

    def __init__(self, param: SolverParameter, rule: Rule, histories: int) -> None:
        self._param, self._rule, self._histories = param, rule, histories
        self._history: dict[Parameter, list[Blob]] = {}
        self.history: list[Blob] = []
        """In a solverstate's order: every parameter's first history, then every parameter's second."""
        self.rate = Blob(())
        """To be set before each run."""
        self.momentum_correction = Blob(())
        """The same, for a rule that reads it."""
        self.norm = 0.0
        """The L2 norm of all of the latest gradients, if they are clipped."""

    def cover(self, parameters: Iterable[Parameter]) -> None:
        """Update these parameters from now on. Those that it had before keep their history."""
        known = {parameter.blob: blobs for parameter, blobs in self._history.items()}
        self._history = {
            p: known.get(p.blob) or [Blob(p.blob.shape) for _ in range(self._histories)] for p in parameters
        }
        self.history[:] = [blobs[n] for n in range(self._histories) for blobs in self._history.values()]

    def trace(self, graph: Graph) -> None:
        param, rate = self._param, graph.read(self.rate)
        gradients = {p: graph.read_diff(p.blob) for p in self._history if p.spec.lr_mult}
        if param.clip_gradients >= 0 and gradients:
            first, *others = [(g * g).sum().reshape() for g in gradients.values()]
            norm = sqrt(sum(others, first))
            graph.check(norm, self._note_norm)
            scale = where(norm > param.clip_gradients, param.clip_gradients / norm, 1)
            gradients = {p: g * scale for p, g in gradients.items()}

        for parameter, gradient in gradients.items():
            weights, history = graph.read(parameter.blob, learned=True), self._history[parameter]
            if param.iter_size > 1:
                gradient *= 1 / param.iter_size
            if decay := param.weight_decay * parameter.spec.decay_mult:
                gradient += decay * (sign(weights) if param.regularization_type == "L1" else weights)
            step, *remembered = self._rule(gradient, rate * parameter.spec.lr_mult, *map(graph.read, history))
            for blob, tensor in zip(history, remembered, strict=True):
                graph.write(blob, tensor)
            graph.write(parameter.blob, weights - step)
            graph.write_diff(parameter.blob, step)

    def _note_norm(self, norm: Array) -> None:
        self.norm = norm.item()
