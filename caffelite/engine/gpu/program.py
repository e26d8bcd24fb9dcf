"""A traced pass on one of PyTorch's devices."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from caffelite.device import synchronize
from caffelite.engine import backend
from caffelite.engine.backend import Inputs, Parts, Receivers, Request, StepTime, owners_of
from caffelite.engine.gpu.batching import batched
from caffelite.engine.gpu.fusing import fused
from caffelite.engine.gpu.lowering import RULES
from caffelite.engine.gpu.primitives import Download, Part
from caffelite.engine.gpu.rules import TORCH_DTYPES, Function, rule
from caffelite.engine.gpu.settings import exactly
from caffelite.engine.gpu.values import Place, Resident, fetch
from caffelite.engine.memory import Value
from caffelite.engine.prepared import Prepared
from caffelite.errors import CaffeError
from caffelite.ir.dtypes import BF16, F16, DType
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.pointwise import Pointwise
from caffelite.ir.tensor import Tensor, rewrite, topological

Tensors = dict[Tensor, Any]


class _Context(NamedTuple):
    place: Place
    numbers: Mapping[Tensor, int]
    """Where each source is among a run's values."""
    steady: Collection[Tensor]
    parts: Parts


class Program(backend.Program):
    def __init__(
        self, results: Sequence[Tensor], shown: int, changed: Collection[int], parts: Parts, device: str, dtype: DType
    ) -> None:
        """The first results, as many as are `shown`, go to Python and not to blobs."""
        lowered: dict[Tensor, Tensor] = {}
        calls = fused(rewrite(results, lowered, Lowering(RULES, None)))
        lowered = {x: calls[y] for x, y in lowered.items() if y in calls}
        results = [Download()(lowered[x]) if number < shown else lowered[x] for number, x in enumerate(results)]
        super().__init__(results, changed)
        self._context = _Context(
            Place(torch.device(device), TORCH_DTYPES[dtype]),
            {source: number for number, source in enumerate(self.sources)},
            self.steady,
            [(name, [lowered[x] for x in written if x in lowered]) for name, written in parts],
        )

    def _executable(self, requests: Sequence[Request]) -> "Executable":
        return Executable(requests, self._context)


class Executable:
    def __init__(self, requests: Sequence[Request], context: _Context) -> None:
        results = batched([request.tensor for request in requests], context.steady)
        self._requests = [request._replace(tensor=x) for request, x in zip(requests, results, strict=True)]
        self._context = context
        self._steps = _Steps(results, context.steady, context)
        read = dict.fromkeys([*(x for step in self._steps.steps for x in step.node.inputs), *results])
        self._preparation = _Preparation([x for x in read if x in context.steady], context)

    def run(self, inputs: Inputs, receivers: Receivers = ()) -> list[Value]:
        sources, (device, floats) = inputs[0], self._context.place
        with exactly(device):
            tensors = self._steps.run(sources, self._preparation.bring_up_to_date(sources))
        values: list[Value] = []
        for x, last in self._requests:
            tensor = tensors[x].wait() if isinstance(x.op, Download) else tensors[x]
            values.append(Resident(tensor, floats, x.shape if last else None))
        for result, receive in receivers:
            receive(np.asarray(values[result].memory).view(f"f{floats.itemsize}"))
        return values

    def profile(self, inputs: Inputs, repeats: int) -> list[StepTime]:
        sources = inputs[0]
        device, owners, rounds = self._context.place.device, owners_of(self._context.parts), list[list[float]]()

        def note_time() -> None:
            synchronize(str(device))
            rounds[-1].append(perf_counter())

        with exactly(device):
            for _ in range(repeats):
                prepared = self._preparation.bring_up_to_date(sources)
                rounds.append([])
                note_time()
                self._steps.run(sources, prepared, note_time)
        return [
            StepTime((owners[node],) if node in owners else (), *_describe(node), median(times))
            for (node, _, _), times in zip(self._steps.steps, np.diff(rounds).T.tolist(), strict=True)
            if node.inputs and not isinstance(node.op, Part)
        ]


class _Preparation(Prepared[torch.Tensor]):
    def __init__(self, tensors: Sequence[Tensor], context: _Context) -> None:
        super().__init__(tensors, context.numbers, context.place)
        self._context = context

    def _compute(self, tensors: Sequence[Tensor], sources: Sequence[Value], again: bool) -> Tensors:
        return _Steps(tensors, (), self._context).run(sources, {})


class _Step(NamedTuple):
    node: Tensor
    function: Function
    dead: list[Tensor]
    """What no later step reads."""


class _Steps:
    """The calls that lead from what is `given` to some results."""

    def __init__(self, results: Sequence[Tensor], given: Collection[Tensor], context: _Context) -> None:
        self._context, self.steps = context, list[_Step]()
        needed = set(results)
        for node in reversed(_in_order(results, given)):
            if node in context.numbers:
                function: Function = partial(fetch, source=node, place=context.place, keep=node not in context.steady)
            else:
                function = rule(node.op, node, context.place)
            self.steps.append(_Step(node, function, [*set(node.inputs) - needed]))
            needed.update(node.inputs)
        self.steps.reverse()

    def run(self, sources: Sequence[Value], tensors: Tensors, after_each: Callable[[], None] | None = None) -> Tensors:
        numbers = self._context.numbers
        try:
            for node, function, dead in self.steps:
                if node in numbers:
                    tensors[node] = function(sources[numbers[node]])
                else:
                    tensors[node] = function(*[tensors[x] for x in node.inputs])
                for x in dead:
                    del tensors[x]
                if after_each:
                    after_each()
        except torch.OutOfMemoryError as error:
            tensors.clear()  # or the traceback would hold them while the caller tries again
            owner = owners_of(self._context.parts).get(node)
            layer = f"layer '{owner}': " if owner else ""
            raise CaffeError(
                f"{layer}out of memory on {self._context.place.device} for an array of shape {node.shape}; "
                "try a smaller batch"
            ) from error.with_traceback(None)
        return tensors


def _in_order(results: Sequence[Tensor], given: Collection[Tensor]) -> list[Tensor]:
    """A call's parts are taken at once, so that each is freed by itself."""
    places = {node: place for place, node in enumerate(topological(results, stop=given))}
    return sorted(places, key=lambda node: places[node.inputs[0] if isinstance(node.op, Part) else node])


def _describe(y: Tensor) -> tuple[str, int]:
    """The algorithm, and its multiply-adds."""
    op, dtype = y.op, y.inputs[0].dtype
    name = op.function if isinstance(op, Pointwise) else type(op).__name__
    multiply_adds = op.multiply_adds(y, *y.inputs)
    return f"{dtype.name} {name}" if multiply_adds and dtype in (BF16, F16) else name, multiply_adds
