"""One framework training what its folder holds: `python -m harness.trainer FRAMEWORK [ACCURACY]`.

It answers with the loss of its first step. Each line of its input then says for how many seconds to time steps or,
given an accuracy, starts training to that. Each answer is one line of JSON.
"""

import sys
from pathlib import Path
from time import perf_counter

from caffelite.proto.caffe_pb2 import SolverParameter
from harness.worker import answering, median_ms, peak_mb

SOLVER = "solver.binaryproto"


def load(framework):
    param = SolverParameter.FromString(Path(SOLVER).read_bytes())
    interval, param.test_interval = param.test_interval, 2**31 - 1  # tests are run from here, off the clock
    if framework == "caffelite":
        from caffelite import get_solver

        return get_solver(param), interval
    from harness.pytorch import Trainer
    from harness.pytorch_ssd import DetectorTrainer

    kind = DetectorTrainer if param.net_param.layer[0].type == "AnnotatedData" else Trainer
    return kind(param, compiled=framework == "torch.compile"), interval


def race(solver, interval, goal):
    """Train until a test reaches the goal, or to `max_iter`."""
    seconds = accuracy = 0
    while accuracy < goal and solver.iter < solver.param.max_iter:
        start = perf_counter()
        solver.step(min(interval - solver.iter % interval, solver.param.max_iter - solver.iter))
        seconds += perf_counter() - start
        accuracy = float(solver.test()["accuracy"])
    return {"seconds": seconds, "accuracy": accuracy, "iterations": solver.iter}


def main(framework, goal=None):
    answer, start = answering(), perf_counter()
    solver, interval = load(framework)
    solver.step(1)
    answer(loss=solver.loss, first_step=perf_counter() - start)
    for line in sys.stdin:
        figures = race(solver, interval, float(goal)) if goal else {"ms": median_ms(solver.step, 1, float(line))}
        answer(**figures, peak_mb=peak_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
