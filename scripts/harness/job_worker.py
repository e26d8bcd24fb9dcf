"""One engine doing the task in the present folder: `python -m harness.job_worker ENGINE`.

The first fifth of the steps warm the engine up. It answers with one line of JSON: the mean time of the others, and the
resident memory at each checkpoint. It saves the checkpoints' results as `ENGINE-STEP.npz`.
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

from harness.jobs import JOBS, TASK, Task
from harness.worker import answering, memory_mb

REPEATS = 2
"""A repeated size runs so many times to settle, and as many again on the clock."""


def checkpoints(steps):
    """The step that ends each tenth, counted from 1."""
    return sorted({steps * tenth // 10 for tenth in range(1, 11)} - {0})


def repeated_ms(step, shapes):
    seconds = 0
    for shape in shapes:
        for run in range(2 * REPEATS):
            start = perf_counter()
            step(shape)
            if run >= REPEATS:
                seconds += perf_counter() - start
    return 1000 * seconds / (REPEATS * len(shapes))


def main(engine):
    answer, task = answering(), Task(**json.loads(Path(TASK).read_text()))
    job = JOBS[task.job]
    step = job.start(task, engine)
    warm_up, due = len(task.shapes) // 5, checkpoints(len(task.shapes))
    seconds, resident = 0, []
    for number, shape in enumerate(task.shapes, 1):
        start = perf_counter()
        results = step(shape)
        if number > warm_up:
            seconds += perf_counter() - start
        if number in due:
            np.savez(f"{engine}-{number}", *results)
            resident.append(memory_mb("VmRSS"))
    timed = task.shapes[warm_up:]
    figures = {"ms": 1000 * seconds / len(timed)}
    if job.repeats and engine == "caffelite":
        figures["repeated_ms"] = repeated_ms(step, timed)
    answer(**figures, resident_mb=resident)


if __name__ == "__main__":
    main(*sys.argv[1:])
