"""How long a net's forward and backward passes take, as a whole and step by step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod, sqrt
from time import perf_counter
from typing import NamedTuple

import numpy as np

from caffelite.device import synchronize
from caffelite.engine import Pass, Role, StepTime, Traced
from caffelite.layers.normalization.batch_norm import BatchNorm
from caffelite.net.net import Net

_WARM_UP = 4
"""Rounds until all is compiled and the forward pass has learnt what to store for the backward pass."""


class Timing(NamedTuple):
    seconds: float
    """The mean time of the whole pass."""
    steps: list[StepTime]

    def by_layer(self) -> defaultdict[str, float]:
        """The time of the steps that are mainly each layer's. It is 0 for a layer that is fused into another."""
        seconds = defaultdict[str, float](float)
        for step in self.steps:
            for layer in step.parts[:1]:
                seconds[layer] += step.seconds
        return seconds


def fill_with_noise(net: Net) -> None:
    """Give values to the inputs, and to weights that have none. Kernels skip zeros, so those would be timed short."""
    random = np.random.default_rng(0)
    for number, name in enumerate(net.inputs):
        # As a label or an index, each of these is 0. Later inputs may be sizes or boxes, and so are not negative.
        net.blobs[name].assign(random.uniform(0 if number else -0.99, 0.99, net.blobs[name].shape))
    for layer in net.layers:
        weights = layer.blobs[0] if layer.blobs else None
        if weights is not None and len(weights.shape) > 1 and weights.count and not weights.peek().any():
            deviation = sqrt(2 / prod(weights.shape[1:]))  # He's, which keeps the size of values through ReLUs
            weights.assign(deviation * random.standard_normal(weights.shape, np.float32))
        if isinstance(layer, BatchNorm) and not layer.blobs[1].peek().any():
            for blob in layer.blobs[1:3]:  # variances of 0 would make the values overflow
                blob.assign(1)


def time_net(net: Net, iterations: int) -> tuple[Timing, Timing]:
    """Time the forward pass, and unless the net is narrow a backward pass that stores all learned and input diffs."""
    wiring, runner = net.wiring, net.runner
    wanted = [parameter.blob for parameter in wiring.parameters] + [net.blobs[name] for name in net.inputs]
    whole = runner.prepare(wiring.forward(), wiring.sites)
    runner.run(whole)
    forward, backward = whole.calls, [] if net.is_narrow else runner.prepare(wiring.backward(wanted=wanted)).calls
    rounds = [(_time_each(forward), _time_each(backward)) for _ in range(_WARM_UP + iterations)][_WARM_UP:]

    sites = wiring.sites
    owners = (
        [(site, action) for site in sites for action in site.forward(lambda blob: Role.DATA)],
        [(site, action) for site in reversed(sites) for action in site.backward(lambda blob: Role.DIFF, ())],
    )
    timings = []
    for calls, actions, times in zip((forward, backward), owners, zip(*rounds, strict=True), strict=True):
        means = [sum(samples) / iterations for samples in zip(*times, strict=True)]
        in_python = (site.layer.name for site, action in actions if not isinstance(action, Traced))
        timings.append(Timing(sum(means), list(_steps(calls, means, in_python, iterations))))
    return timings[0], timings[1]


def _time_each(calls: Sequence[Callable[[], None]]) -> list[float]:
    times = []
    for call in calls:
        start = perf_counter()
        call()
        synchronize()
        times.append(perf_counter() - start)
    return times


def _steps(
    calls: Sequence[Callable[[], None]], seconds: Sequence[float], in_python: Iterator[str], repeats: int
) -> Iterator[StepTime]:
    for call, mean in zip(calls, seconds, strict=True):
        yield from call.profile(repeats) if isinstance(call, Pass) else [StepTime((next(in_python),), "NumPy", 0, mean)]
