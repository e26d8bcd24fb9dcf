"""The peak memory of training: `python -m harness.memory_worker ENGINE SOLVER ITERATIONS`, as one line of JSON."""

import sys
from time import perf_counter

from harness.engines import PYCAFFE
from harness.worker import answering, peak_mb


def main(engine, definition, iterations):
    answer = answering()
    solver = __import__(PYCAFFE[engine]).get_solver(definition)
    solver.step(int(iterations) - 1)
    start = perf_counter()
    solver.step(1)
    answer(ms=1000 * (perf_counter() - start), peak_mb=peak_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
