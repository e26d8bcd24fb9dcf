"""One engine on one model: `python -m harness.worker ENGINE PRECISION FOLDER THREADS RESULTS OUTPUT...`.

It saves its first outputs to RESULTS, and then times the engine for as many seconds as each line of its input says.
Each step is answered with one line of JSON.
"""

import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from harness.engines import INPUTS, LINEUPS

FEWEST_RUNS = 3


def median_ms(run, inputs, seconds):
    run(inputs)  # other engines have had the caches since the last round
    times, end = [], time.perf_counter() + seconds
    while len(times) < FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def memory_mb(field):
    """From /proc, because getrusage would count the parent's memory too. None where there is no /proc."""
    status = Path("/proc/self/status")
    kilobytes = re.search(rf"{field}:\s*(\d+)", status.read_text()) if status.exists() else None
    return kilobytes and int(kilobytes[1]) / 1024


def peak_mb():
    return memory_mb("VmHWM")


def settle():
    """Wait, for a second at most, until the engine's threads stop spinning, so that they do not slow the next one."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def answering():
    """A function that sends figures to the parent."""
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print

    def answer(**figures):
        settle()
        print(json.dumps(figures), file=channel, flush=True)

    return answer


def moved(x, source, destination):
    """A copy with one axis elsewhere."""
    return np.moveaxis(x, source, destination).copy() if x.ndim > 1 else x


def main(engine, precision, folder, threads, results, *outputs):
    answer, entry = answering(), LINEUPS[precision][engine]
    inputs = {name: moved(x, 1, entry.channel_axis) for name, x in np.load(Path(folder, INPUTS)).items()}
    start = time.perf_counter()
    run = entry.load(Path(folder), list(outputs), int(threads))
    values = run(inputs)
    seconds = time.perf_counter() - start
    np.savez(results, *(moved(value, entry.channel_axis, 1) for value in values))
    answer(first_result=seconds)
    for line in sys.stdin:
        answer(ms=median_ms(run, inputs, float(line)), peak_mb=peak_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
