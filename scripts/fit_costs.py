"""Fit the planner's table of costs to this machine: `python scripts/fit_costs.py`.

It times every algorithm on convolutions of many shapes, and then adjusts each cost in turn until the model's times
agree best with those. It prints the table for `caffelite/kernels/costs.py`, and how well each table chooses. Costs
that no forward convolution depends on are left as they are.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import numpy as np

from caffelite.engine import Blob, Convolution, Graph, Pass, Tensor, Traced, Window, Workspace, maximum
from caffelite.engine.cpu import Planning
from caffelite.engine.cpu.lowering import RULES
from caffelite.ir.lowering import Lowering
from caffelite.ir.ops.leaves import Source
from caffelite.ir.tensor import channels_last, plain
from caffelite.kernels.costs import Costs
from caffelite.kernels.machine import Machine
from caffelite.kernels.toom_cook import Filtering

LAYERS = 8
"""In a row, each with weights of its own. There are more if the model expects those to come from memory."""
FITTED = [name for name in Costs._fields if name not in ("fma_latency", "from_memory")]
"""Those two are facts of the hardware. In a fit they would only make up for what the model leaves out."""
FACTORS = 0.5, 0.7, 0.85, 0.95, 1.05, 1.18, 1.4, 2
PULL = 0.002
"""How strongly each cost is held to its present value, so that one which hardly matters does not drift."""


class Case(NamedTuple):
    channels: int
    outputs: int
    side: int
    taps: tuple[int, int]

    def layer(self, x: Tensor, weights: Tensor) -> Tensor:
        windows = tuple(Window(size, pad=size // 2) for size in self.taps)
        return Convolution(windows, (self.side, self.side))(x, weights)

    @property
    def layers(self) -> int:
        weights, machine = self.channels * self.outputs * self.taps[0] * self.taps[1], Machine.here()
        cached = machine.with_weights(LAYERS * weights) != machine
        return LAYERS if cached else max(LAYERS, machine.caches.l3 // weights * 2)

    def algorithms(self) -> Iterator[tuple[str, str]]:
        """Each as the candidates that the planner must prefer."""
        yield from (("direct sums", name) for name in ("product", "skipping product"))
        for down, across in Filtering.choices(*self.taps) if self.taps != (1, 1) else ():
            name = f"winograd F({down.outputs}x{across.outputs}, {down.taps}x{across.taps})"
            yield from ((name, f"filters transformed {where}") for where in ("once", "in the task"))


CASES = [
    *(Case(c, c, side, (3, 3)) for c, side in [(32, 75), (64, 56), (96, 35), (128, 28), (256, 14), (512, 7)]),
    *(Case(c, c, side, (3, 3)) for c, side in [(64, 12), (128, 7), (256, 4), (256, 28), (512, 14), (128, 60)]),
    *(Case(c, k, side, (3, 3)) for c, k, side in [(32, 128, 27), (64, 256, 13), (160, 320, 14), (192, 384, 7)]),
    *(Case(c, 4 * c, side, (1, 1)) for c, side in [(32, 56), (64, 56), (128, 28), (256, 14), (512, 7), (48, 13)]),
    *(Case(4 * c, c, side, (1, 1)) for c, side in [(32, 56), (64, 56), (128, 28), (256, 14), (512, 7), (96, 13)]),
    *(Case(c, c, side, (1, 1)) for c, side in [(128, 56), (256, 28), (512, 14), (1024, 7), (768, 17), (256, 3)]),
    *(Case(c, k, side, (5, 5)) for c, k, side in [(32, 96, 28), (48, 64, 35), (48, 128, 7), (96, 256, 27)]),
    *(Case(c, c, side, taps) for c, side, taps in [(128, 17, (1, 7)), (192, 17, (7, 1)), (384, 8, (1, 3))]),
]

Trial = tuple[Case, tuple[str, str]]


@lru_cache(2)
def _weights(shape: tuple[int, ...]) -> np.ndarray:
    """They keep the size of the values, and leave half of them negative."""
    noise = np.random.default_rng(1).standard_normal(shape, np.float32) * (2 / np.prod(shape[1:])) ** 0.5
    return noise - noise.mean((1, 2, 3), keepdims=True)


def measure(case: Case, preferred: tuple[str, str], repeats: int) -> float:
    """Seconds for one layer, after a ReLU."""
    random, x, y = np.random.default_rng(0), Blob(1, case.channels, case.side, case.side), Blob()
    x.assign(random.standard_normal(x.shape))
    tiny = Blob(1)
    x.channels_last = y.channels_last = True
    there, back = (case.outputs, case.channels, *case.taps), (case.channels, case.outputs, *case.taps)
    weights = [Blob(shape) for shape in (there, back) * (case.layers // 2)]
    for blob in weights:
        blob.assign(_weights(blob.shape))

    def trace(graph: Graph) -> None:
        value = graph.read(x)
        for blob in weights:
            value = case.layer(maximum(value, 0), graph.read(blob, learned=True))
        graph.write(y, value)
        graph.write(tiny, graph.read(tiny) + 1)  # its step shows what timing a step costs

    steps = Pass([Traced("", "", trace)], Workspace(planning=Planning(Machine.here(), preferred))).profile(repeats)
    return median([step.seconds for step in steps if step.multiply_adds][::2]) - min(step.seconds for step in steps)


def predict(trials: Sequence[Trial], costs: Costs) -> np.ndarray:
    """The model's cycles for each."""
    machine = Machine.here()._replace(costs=costs)
    return np.array([_cycles(case, preferred, machine) for case, preferred in trials])


def _cycles(case: Case, preferred: tuple[str, str], machine: Machine) -> float:
    x = maximum(Source((1, case.channels, case.side, case.side), 0, channels_last(4), learned=False)(), 0)
    y = case.layer(x, Source((case.outputs, case.channels, *case.taps), 1, plain(4), learned=True)())
    chosen = []
    machine = machine.with_weights(case.layers * y.inputs[1].count)
    planning = Planning(machine, preferred, observer=lambda op, inputs, ranking: chosen.append(ranking[0]))
    Lowering(RULES, planning)(y.op, *y.inputs)
    return chosen[-1].cycles


def misfit(trials: Sequence[Trial], seconds: np.ndarray, costs: Costs) -> float:
    """The variance of the logarithm of the model's error. The clock's rate drops out of it."""
    return float(np.log(predict(trials, costs) / seconds).var())


def fit(trials: Sequence[Trial], seconds: np.ndarray, sweeps: int) -> Costs:
    def badness(costs: Costs) -> float:
        return misfit(trials, seconds, costs) + PULL * float(np.square(np.log(np.divide(costs, Costs()))).sum()) / 4

    best = Costs()
    for name in FITTED * sweeps:
        value = getattr(best, name)
        best = min([best, *(best._replace(**{name: float(f"{value * f:.2g}")}) for f in FACTORS)], key=badness)
    return best


def regret(trials: Sequence[Trial], seconds: np.ndarray, costs: Costs) -> float:
    """How much longer the algorithm of fewest cycles takes than the fastest, in geometric mean over the cases."""
    cycles, ratios = predict(trials, costs), []
    for case in CASES:
        mine = np.array([other == case for other, _ in trials])
        ratios.append(seconds[mine][cycles[mine].argmin()] / seconds[mine].min())
    return float(np.exp(np.log(ratios).mean())) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3, help="the best of these is taken, since machines drift")
    parser.add_argument("--sweeps", type=int, default=2)
    options = parser.parse_args()
    trials = [(case, preferred) for case in CASES for preferred in case.algorithms()]
    seconds = np.min([[measure(*trial, options.repeats) for trial in trials] for _ in range(options.rounds)], axis=0)
    fitted = fit(trials, seconds, options.sweeps)
    for title, costs in ("present", Costs()), ("fitted", fitted):
        error, loss = misfit(trials, seconds, costs) ** 0.5, regret(trials, seconds, costs)
        print(f"The {title} table is off by {error:.0%}, and its choices lose {loss:.1%}.")
    for name, old, new in zip(Costs._fields, Costs(), fitted, strict=True):
        print(f"{name}: float = {new:g}" + (f"  # was {old:g}" if new != old else ""))


if __name__ == "__main__":
    main()
