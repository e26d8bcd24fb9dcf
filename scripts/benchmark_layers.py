"""Time each layer type forward and backward, beside BVLC Caffe if CAFFELITE_BVLC names an installation of it.

A layer is alone in a net, which `net.forward()` or `net.backward()` runs. So nothing is fused with it, its blobs are
in Caffe's layout, and the call's own cost counts. The engines take turns; a time is the best of the rounds' medians.
"""

import argparse
import json
import tempfile
from pathlib import Path

from harness.engines import PYCAFFE
from harness.layer_table import NOT_IN_BVLC, ROWS, copies, definition, limits
from harness.processes import exit_with, python_of, run
from harness.tables import heading, row

from caffelite.cli.flags import positive

DIRECTIONS = "forward", "backward"

Job = tuple[str, str]
"""A row's name and a direction."""


def measure(engine: str, jobs: list[Job], seconds: float) -> dict[Job, float]:
    """Microseconds for one layer."""
    jobs = [job for job in jobs if engine != "bvlc" or job[0] not in NOT_IN_BVLC]
    with tempfile.TemporaryDirectory() as scratch:
        folder, orders = Path(scratch), []
        for number, (name, direction) in enumerate(jobs):
            (folder / f"{number}.prototxt").write_text(definition(name, direction))
            orders.append((f"{number}.prototxt", direction, limits(ROWS[name])))
        (folder / "jobs.json").write_text(json.dumps(orders))
        run(python_of(engine), "-m", "harness.layer_worker", PYCAFFE[engine], folder, seconds, folder=folder)
        times = json.loads((folder / "times.json").read_text())
    return {job: 1000 * ms / copies(job[0]) for job, ms in zip(jobs, times, strict=True)}


def cells(ours: float | None, theirs: float | None) -> list[str]:
    times = ["-" if time is None else f"{time:,.{0 if time >= 100 else 1}f}" for time in (ours, theirs)]
    return [*times, f"{theirs / ours:.2f}x" if ours and theirs else "-"]


def main() -> None:
    types = sorted({name.split()[0] for name in ROWS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=types, default=types, metavar="TYPE", help="default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each engine (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each row in a turn (default: %(default)s)")
    options = parser.parse_args()

    names = sorted((name for name in ROWS if name.split()[0] in options.types), key=str.lower)
    jobs = [(name, direction) for name in names for direction in DIRECTIONS[: 1 + ROWS[name].backward]]
    best: dict[str, dict[Job, float]] = {engine: {} for engine in PYCAFFE}
    for _ in range(options.rounds):
        for engine in filter(python_of, PYCAFFE):
            for job, time in measure(engine, jobs, options.seconds).items():
                best[engine][job] = min(time, best[engine].get(job, time))

    columns = [title for way in DIRECTIONS for title in (way.title(), "BVLC", "BVLC / ours")]
    heading("Microseconds a pass", "Layer", *columns)
    for name in names:
        row(name, *(cell for way in DIRECTIONS for cell in cells(*(best[e].get((name, way)) for e in PYCAFFE))))


if __name__ == "__main__":
    exit_with(main)
