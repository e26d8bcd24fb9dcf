"""Time training in caffelite beside PyTorch, and print a Markdown table.

caffelite reads an LMDB. PyTorch has its data in memory, and uses channels-last and the fused optimiser. Each has its
own process, and they take turns. They start from the same weights, and must agree on the first loss. A step's time
is the best of the rounds' medians. torch.compile keeps its code in PyTorch's cache folder, so only its first run waits.
For an SSD, caffelite also decodes and augments JPEG files, while PyTorch is given the finished batches.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from importlib.util import find_spec
from itertools import product
from math import inf, isclose
from pathlib import Path
from statistics import median

import numpy as np
from harness import detectors, processes, training_nets, weights
from harness.tables import OURS, Figures, cells, heading, row, speedup
from harness.trainer import SOLVER

from caffelite import get_solver, init_log
from caffelite.cli.flags import positive
from caffelite.datasets import convert_arrays, read_idx
from caffelite.jit.target import thread_count
from caffelite.proto import read_net, read_solver, write_binary, write_text
from caffelite.proto.caffe_pb2 import SolverParameter

RECIPE = Path(__file__).resolve().with_name("fashion_mnist")
GOAL = 0.92
BATCHES = 8
"""Of random records, for timing steps."""

Data = dict[str, tuple[np.ndarray, np.ndarray]]
"""Images and labels, for "train" and perhaps "test". A detector has none: `detectors` makes its data."""


def random_task(net: str, batch: int) -> tuple[SolverParameter, Data]:
    param = read_solver("base_lr: 1e-4 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 random_seed: 1")
    param.MergeFrom(SolverParameter(max_iter=2**31 - 1, snapshot_after_train=False))
    known, prototxt = net in training_nets.NETS, detectors.SMALL_SSD if net == "ssd" else Path(net)
    if not known and detectors.trains_detector(read_net(prototxt).param):
        param.net_param.CopyFrom(detectors.train_net(prototxt))
        return param, {}
    definition, shape = training_nets.built_in(net) if known else training_nets.fine_tuned(prototxt, batch)
    random, count = np.random.default_rng(0), BATCHES * shape[0]
    data = random.integers(256, size=(count, *shape[1:]), dtype=np.uint8)
    param.net_param.CopyFrom(definition)
    return param, {"train": (data, random.integers(training_nets.CLASSES, size=count))}


def fashion_task(folder: Path) -> tuple[SolverParameter, Data]:
    def read(name: str, axes: int) -> np.ndarray:
        path = folder / f"{name}-idx{axes}-ubyte"
        return read_idx(path if path.exists() else path.with_suffix(".gz"), axes)

    param = read_solver(RECIPE / "solver.prototxt")
    param.net_param.CopyFrom(read_net(RECIPE / param.net).param)
    param.ClearField("net")
    names = {"train": "train", "test": "t10k"}
    return param, {part: (read(f"{n}-images", 3)[:, None], read(f"{n}-labels", 1)) for part, n in names.items()}


@contextmanager
def laid_out(param: SolverParameter, data: Data) -> Iterator[Path]:
    """A folder with the solver, its first weights and its data, as each framework reads them."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for part, (images, labels) in data.items():
            convert_arrays(images, labels, f"{part}_lmdb")
            np.savez(part, images=images, labels=labels)
        write_binary(SOLVER, param)
        if is_detector := detectors.trains_detector(param.net_param):
            detectors.write_database(param.net_param)
        net = get_solver(param).net
        weights.save_for_pytorch(net)
        if is_detector:
            detectors.save_for_pytorch(net)
        del net
        yield Path(folder)


@contextmanager
def started(folder: Path, options: argparse.Namespace, *goal: float) -> Iterator[dict]:
    """Each framework's process, with what it said of its first step."""
    with ExitStack() as stack:
        trainers = {}
        for name in options.frameworks:
            command = [sys.executable, "-m", "harness.trainer", name, *goal]
            trainer = stack.enter_context(processes.Child(name, command, options.threads, folder))
            trainers[name] = trainer, trainer.answer()
        yield trainers


def time_steps(options: argparse.Namespace) -> None:
    names = options.frameworks
    columns = *(f"{name}, ms" for name in names), "Fastest rival / ours", *(f"{name}, peak MB" for name in names)
    heading(f"One step of SGD (threads {options.threads})", "Net", *columns)
    for net in options.nets:
        with laid_out(*random_task(net, options.batch)) as folder, started(folder, options) as trainers:
            figures: Figures = {name: first for name, (_, first) in trainers.items()}
            losses = {name: first["loss"] for name, first in figures.items()}
            if not all(isclose(loss, losses[OURS], rel_tol=1e-3) for loss in losses.values()):
                raise processes.EngineError(f"{net}: the first losses differ: {losses}")
            for _ in range(options.rounds):
                for name, (trainer, _) in trainers.items():
                    timed = trainer.time(options.seconds)
                    figures[name] |= timed | {"ms": min(timed["ms"], figures[name].get("ms", inf))}
        ratio = f"{speedup(figures):.2f}x" if len(names) > 1 else "-"
        row(Path(net).stem, *cells(figures, names, "ms"), ratio, *cells(figures, names, "peak_mb"))


def compare_memory(options: argparse.Namespace) -> None:
    """In the third iteration every copy of the weights has been made and used."""
    engines = [OURS, "bvlc"] if processes.python_of("bvlc") else [OURS]
    columns = (f"{engine}, {figure}" for figure in ("peak MB", "ms") for engine in engines)
    heading(f"Three iterations of SGD (threads {options.threads})", "Net", "iter_size", *columns)
    for net, iter_size in product(options.nets, options.memory):
        param = read_solver(f"base_lr: 1e-9 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 iter_size: {iter_size}")
        param.net_param.CopyFrom(training_nets.on_noise(Path(net), options.batch))
        figures: Figures = {}
        with tempfile.TemporaryDirectory() as folder:
            write_text(Path(folder, "solver.prototxt"), param)
            for engine in engines:
                command = [processes.python_of(engine), "-m", "harness.memory_worker", engine, "solver.prototxt", 3]
                with processes.Child(engine, command, options.threads, Path(folder)) as trainer:
                    figures[engine] = trainer.answer()
        row(Path(net).stem, str(iter_size), *cells(figures, engines, "peak_mb"), *cells(figures, engines, "ms"))


def time_to_accuracy(options: argparse.Namespace) -> None:
    columns = "Seconds of training", "Iterations", "Accuracy", "Seconds to start", "Peak MB"
    heading(f"Fashion-MNIST to {GOAL:.0%} (threads {options.threads})", "Framework", *columns)
    with laid_out(*fashion_task(options.fashion_mnist)) as folder, started(folder, options, GOAL) as trainers:
        for name, (trainer, first) in trainers.items():
            end = trainer.time(0)
            seconds = f"{end['seconds']:.1f}" + " (not reached)" * (end["accuracy"] < GOAL)
            start, peak = f"{first['first_step']:.1f}", f"{end['peak_mb'] or np.nan:.0f}"
            row(name, seconds, str(end["iterations"]), f"{end['accuracy']:.2%}", start, peak)


def time_ranks(options: argparse.Namespace) -> None:
    """Every rank has the same batch and the same threads, so that at best the time of a step stays as it is.

    As many separate jobs at once show how much of the loss comes from sharing the machine.
    """
    ranks, threads = options.ranks, max(options.threads // options.ranks, 1)
    columns = "Gradients, MB", "1 rank, ms", f"{ranks} jobs, ms", f"{ranks} ranks, ms", "Efficiency"
    heading(f"One step of SGD (threads {threads} for each rank)", "Net", *columns)
    for net in options.nets:
        param, data = random_task(net, options.batch)
        param.max_iter, param.display = options.iterations, 1
        with laid_out(param, data):
            write_text("solver.prototxt", param)
            size = sum(array.nbytes for array in np.load("weights.npz").values())
            rounds = [[step_ms(jobs, threads) for jobs in ([1], [1] * ranks, [ranks])] for _ in range(options.rounds)]
        times = np.min(rounds, axis=0)
        row(Path(net).stem, f"{size / 1e6:.1f}", *(f"{ms:.1f}" for ms in times), f"{times[0] / times[-1]:.0%}")


def step_ms(jobs: list[int], threads: int) -> float:
    """In the slowest of several jobs that run at once, with so many ranks each."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return max(pool.map(job_step_ms, jobs, [threads] * len(jobs)))


def job_step_ms(ranks: int, threads: int) -> float:
    command = sys.executable, "-m", "caffelite", "train", "-solver", "solver.prototxt", "-workers", ranks
    log = processes.run(*command, CAFFELITE_THREADS=str(threads), GLOG_minloglevel="0")
    return 1000 / median(map(float, re.findall(r"\((\S+) iter/s", log)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, nets = parser.add_argument, list(training_nets.NETS)
    kinds = f"{', '.join(nets)}, ssd, a deploy prototxt to fine-tune, or an SSD's train net"
    add("nets", nargs="*", default=nets, metavar="NET", help=kinds)
    add("--batch", type=positive, default=16, help="for a deploy prototxt (default: %(default)s)")
    add("--threads", type=positive, default=thread_count(), help="default: %(default)s")
    add("--compile", action="store_true", help="also time PyTorch with torch.compile")
    add("--rounds", type=positive, default=3, help="turns of each framework (default: %(default)s)")
    add("--seconds", type=float, default=1, help="the length of a turn (default: %(default)s)")
    add("--iterations", type=positive, default=50, help="the length of a turn with --ranks (default: %(default)s)")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--fashion-mnist", type=Path, metavar="IDX_FOLDER", help="instead, time training to 92%% accuracy")
    instead("--ranks", type=positive, metavar="N", help="instead, time N ranks of caffelite beside one")
    memory = "instead, compare the peak memory of fine-tuning prototxts with BVLC Caffe's, from CAFFELITE_BVLC"
    instead("--memory", type=positive, nargs="+", metavar="ITER_SIZE", help=memory)
    options = parser.parse_args()
    rivals = ["PyTorch", *["torch.compile"] * options.compile] if find_spec("torch") else []
    options.frameworks = [OURS, *rivals]
    return options


def main() -> None:
    options = parse_arguments()
    init_log(1)
    if options.memory:
        compare_memory(options)
    elif options.ranks:
        time_ranks(options)
    elif options.fashion_mnist:
        time_to_accuracy(options)
    else:
        time_steps(options)


if __name__ == "__main__":
    processes.exit_with(main)
