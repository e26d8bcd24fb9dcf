"""Time a job on inputs whose sizes never repeat, beside that job's rivals, and print a Markdown table.

    python scripts/benchmark_sizes.py stream squeezenet.prototxt:1x48-160x48-160 lenet.prototxt:1-200x28x28
    python scripts/benchmark_sizes.py lmdb fcn
    python scripts/benchmark_sizes.py prefixes deep

A net is a deploy prototxt with one input, or the built-in `fcn` or `deep`. Ranges of batch, height and width may follow
it. To be trained, it must give scores for each pixel.

In every round, each engine in turn starts a process and takes the same sizes. The first fifth of them warm it up, and a
time is the best of the rounds' means over the rest. So only the first round may find the code cache empty. A rival
whose results differ from caffelite's is reported and not timed. BVLC Caffe takes part if CAFFELITE_BVLC names it.
"""

import argparse
import json
import math
import random
import re
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from harness import job_files, weights
from harness.engines import ENGINES, ONNX, ONNX_DYNAMIC
from harness.job_worker import checkpoints
from harness.jobs import JOBS, TASK, Task
from harness.models import Model, add_arguments, check
from harness.processes import Child, EngineError, exit_with, python_of
from harness.tables import OURS, Figures, cells, heading, row, speedup

from caffelite import init_log
from caffelite.cli.flags import positive
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.jit.target import thread_count
from caffelite.proto import write_text

TITLES = {name: engine.title for name, engine in ENGINES.items()} | {"pytorch": "PyTorch"}
RANGE = r"\d+(?:-\d+)?"


def parse_net(text: str, options: argparse.Namespace) -> tuple[Path, str | None]:
    """The prototxt, and its ranges."""
    name, sizes = re.fullmatch(rf"(.*?)(?::({RANGE}x{RANGE}x{RANGE}))?", text).groups()
    prototxt = Path(name)
    if name in job_files.NETS:
        options.cache.mkdir(parents=True, exist_ok=True)
        write_text(prototxt := options.cache / f"{name}.prototxt", job_files.NETS[name]())
    return prototxt, sizes or JOBS[options.job].sizes


def draw(sizes: str, channels: int, count: int) -> list[tuple[int, ...]]:
    """Shapes in random order. They all differ, so there may be fewer, unless the ranges hold only one."""
    bounds = [[int(number) for number in axis.split("-")] for axis in sizes.split("x")]
    lowest, lengths = [axis[0] for axis in bounds], [axis[-1] - axis[0] + 1 for axis in bounds]
    if min(*lowest, *lengths) < 1:
        raise DefinitionError(f"{sizes}: each range must go upward from 1 or more")
    total = math.prod(lengths)
    numbers = random.Random(0).sample(range(total), min(count, total)) if total > 1 else [0] * count
    drawn = np.stack(np.unravel_index(numbers, lengths), axis=1) + lowest
    return [(batch, channels, height, width) for batch, height, width in drawn.tolist()]


def lay_out(model: Model, sizes: str | None, options: argparse.Namespace) -> Task:
    """Write the task, and the files that its job reads, into the present folder."""
    net, job = model.net, options.job
    _, channels, height, width = net.blobs[net.inputs[0]].shape
    shapes = draw(sizes or f"1x{height}x{width}", channels, options.steps)
    names = list(net.layer_dict)
    layer = options.layer or names[len(names) // 2]
    if layer not in names:
        raise DefinitionError(f"--layer: the net has no layer '{layer}'.{did_you_mean(layer, names)}")
    task = Task(job, str(model.folder), net.inputs[0], list(net.outputs), layer, shapes, options.threads)
    Path(TASK).write_text(json.dumps(task._asdict()))
    if any(engine in ENGINES and ENGINES[engine].model == ONNX for engine in options.engines):
        model.file(ONNX_DYNAMIC)
    match job:
        case "dnn":
            job_files.write_photo(task, options.photo)
        case "train":
            job_files.write_solver(task)
        case "lmdb" | "leveldb":
            job_files.write_solver(task, backend=job)
            job_files.write_records(task, backend=job)
            weights.save_for_pytorch(net)
    return task


def run(engine: str, task: Task) -> dict:
    """One round of one engine, after caffelite's."""
    command = [python_of(engine), "-m", "harness.job_worker", engine]
    with Child(engine, command, task.threads, Path.cwd()) as worker:
        figures = worker.answer()
    for step in checkpoints(len(task.shapes)):
        with np.load(f"{OURS}-{step}.npz") as expected:
            check(Path(f"{engine}-{step}.npz"), list(expected.values()), JOBS[task.job].tolerance)
    return figures


def measure(name: str, task: Task, options: argparse.Namespace) -> Figures:
    """Each engine's best times, and its memory in the last round."""
    rounds = {engine: [] for engine in options.engines}
    for _ in range(options.rounds):
        for engine in list(rounds):
            try:
                rounds[engine].append(run(engine, task))
            except EngineError as error:
                if engine == OURS:
                    raise
                print(f"{name}: {TITLES[engine]} failed: {error}", file=sys.stderr)
                del rounds[engine]
    return {
        engine: runs[-1] | {key: min(run[key] for run in runs) for key in ("ms", "repeated_ms") if key in runs[-1]}
        for engine, runs in rounds.items()
    }


def repetition(ours: dict[str, float]) -> list[str]:
    """The cells that set a new size beside a repeated one."""
    if "repeated_ms" not in ours:
        return []
    new, repeated = ours["ms"], ours["repeated_ms"]
    return [f"{repeated:#.3g}", f"{new / repeated:.2f}x, {1000 * (new - repeated):+.0f} µs"]


def show_memory(name: str, task: Task, figures: Figures) -> None:
    heading(f"Resident MB after so many sizes of {name}", "Engine", *map(str, checkpoints(len(task.shapes))))
    for engine, figure in figures.items():
        row(TITLES[engine], *(f"{mb or np.nan:.1f}" for mb in figure["resident_mb"]))


def parse_arguments() -> argparse.Namespace:
    jobs = "jobs:\n" + "\n".join(f"  {name:10}{job.title}" for name, job in JOBS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=jobs, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("job", choices=JOBS, metavar="JOB")
    add_arguments(parser)
    add("--threads", type=positive, default=thread_count(), help="default: %(default)s")
    add("--rounds", type=positive, default=3, help="turns of each engine (default: %(default)s)")
    add("--steps", type=positive, help="the length of a turn (default: the job's)")
    add("--quick", action="store_true", help="one round of a tenth of the steps, or of five")
    add("--alone", action="store_true", help="leave the rivals out")
    add("--layer", help="where a dream ends (default: the middle layer)")
    add("--photo", type=lambda path: Path(path).absolute(), help="what dnn looks at")
    options = parser.parse_args()
    if options.job == "dnn" and not options.photo:
        parser.error("dnn needs a --photo")
    job = JOBS[options.job]
    options.steps = options.steps or job.steps
    if options.quick:
        options.rounds, options.steps = 1, min(options.steps, max(options.steps // 10, 5))
    options.engines = [OURS, *filter(python_of, () if options.alone else job.rivals)]
    return options


def main() -> int:
    options = parse_arguments()
    init_log(1)
    job, engines, nets = JOBS[options.job], options.engines, []
    repeated = ["caffelite, repeated", "New / repeated"] if job.repeats else []
    columns = "Net", *(TITLES[engine] for engine in engines), *repeated
    heading(f"Milliseconds for {job.title} (threads {options.threads})", *columns, "Fastest rival / ours")
    for argument in options.nets:
        prototxt, sizes = parse_net(str(argument), options)
        name = f"{prototxt.stem}, {sizes}" if sizes else prototxt.stem
        model = Model(prototxt.absolute(), 1, options)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            task = lay_out(model, sizes, options)
            figures = measure(name, task, options)
        nets.append((name, task, figures))
        ratio = speedup(figures)
        row(name, *cells(figures, engines, "ms"), *repetition(figures[OURS]), f"{ratio:.2f}x" if ratio else "-")
    if len(ratios := [ratio for *_, figures in nets if (ratio := speedup(figures))]) > 1:
        row("Geometric mean", *[""] * (len(columns) - 1), f"{geometric_mean(ratios):.2f}x")
    if options.job == "memory":
        for net in nets:
            show_memory(*net)
    return int(any(len(figures) < len(engines) for *_, figures in nets))


if __name__ == "__main__":
    exit_with(main)
