"""Time ReLU and ReLU6 on one large blob in caffelite, MNN and PyTorch, and print a Markdown table.

Each engine holds the input already, and writes a separate output. A time is the mean of 100 passes in the best round.
"""

import argparse
import time
from collections.abc import Callable
from timeit import timeit

import MNN.expr
import numpy as np
import torch
from harness.tables import heading, row

import caffelite
from caffelite.cli.flags import positive
from caffelite.jit.target import thread_count

PASSES = 100
CEILINGS = {"ReLU": np.inf, "ReLU6": 6}


def in_caffelite(kind: str, x: np.ndarray) -> Callable[[], np.ndarray]:
    spec = caffelite.NetSpec()
    spec.x = caffelite.layers.Input(shape={"dim": list(x.shape)})
    spec.y = getattr(caffelite.layers, kind)(spec.x)
    net = caffelite.Net(spec.to_proto(), caffelite.TEST)
    net.blobs["x"].data[...] = x
    return lambda: net.forward()["y"]


def in_mnn(kind: str, x: np.ndarray) -> Callable[[], np.ndarray]:
    MNN.expr.set_thread_number(thread_count())
    held, function = MNN.expr.const(x, list(x.shape)), getattr(MNN.expr, kind.lower())
    return lambda: function(held).read()


def in_pytorch(kind: str, x: np.ndarray) -> Callable[[], np.ndarray]:
    torch.set_num_threads(thread_count())
    held, result = torch.from_numpy(x), torch.empty(x.shape)  # a result that is reused is its fastest way
    return lambda: torch.clamp(held, 0, CEILINGS[kind], out=result).numpy()


ENGINES = {"caffelite": in_caffelite, "MNN": in_mnn, "PyTorch": in_pytorch}


def milliseconds(run: Callable[[], np.ndarray]) -> float:
    time.sleep(0.3)  # until the threads of the engine before have stopped spinning
    return 1000 * timeit(run, number=PASSES) / PASSES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=positive, nargs="+", default=[5001, 1001], help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=5, help="turns of each engine (default: %(default)s)")
    options = parser.parse_args()
    x = np.random.default_rng(0).uniform(-10, 10, options.shape).astype(np.float32)
    heading("Milliseconds a pass", "Layer", *ENGINES, "Our largest error")
    for kind, ceiling in CEILINGS.items():
        runs = [load(kind, x) for load in ENGINES.values()]
        error = np.abs(runs[0]() - np.clip(x, 0, ceiling)).max()
        best = np.min([[milliseconds(run) for run in runs] for _ in range(options.rounds)], axis=0)
        row(kind, *(f"{value:.3f}" for value in best), f"{error:g}")


if __name__ == "__main__":
    main()
