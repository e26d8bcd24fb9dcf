"""Train LeNet on a bundled sample of Fashion-MNIST, and leave all its files as a starting point.

No file is overwritten: if DIR is not empty, the demo works in a new folder inside it.

examples:
  caffelite demo
  caffelite demo my-first-net -backend leveldb
"""

import contextlib
import itertools
import logging
import shlex
from argparse import Namespace
from pathlib import Path
from time import perf_counter

import numpy as np

from caffelite.cli.display import solve_with_bar
from caffelite.cli.flags import Parser
from caffelite.datasets import convert_arrays
from caffelite.db import BACKENDS
from caffelite.files import write_bytes
from caffelite.log import logger
from caffelite.solvers import get_solver

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the repository's data folder inside the package.
RESOURCES = _PACKAGE / "resources" if (_PACKAGE / "resources").is_dir() else _PACKAGE.parent / "data"


def configure(parser: Parser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", type=Path, default="caffelite-demo", help="default: %(default)s"
    )
    parser.flag("backend", "lmdb|leveldb", "the databases' format", type=str.lower, choices=BACKENDS, default="lmdb")


def run(flags: Namespace) -> None:
    start, folder = perf_counter(), _empty_folder(flags.folder)
    logger.setLevel(max(logger.level, logging.WARNING))
    with contextlib.chdir(folder):
        print(f"Writing Fashion-MNIST images and LeNet's prototxts to {folder}", flush=True)
        write_files(flags.backend)
        solver = get_solver(Path("lenet_solver.prototxt"))
        print(f"Training for {solver.param.max_iter} iterations", flush=True)
        solve_with_bar(solver)
        accuracy = solver.test()["accuracy"]
    weights, batches = f"{solver.param.snapshot_prefix}_iter_{solver.iter}.caffemodel", solver.param.test_iter[0]
    print(
        f"Test accuracy: {accuracy:.1%}, after {perf_counter() - start:.1f} s\n\n"
        "To go on from here:\n"
        f"  cd {shlex.quote(folder.as_posix())}\n"
        f"  caffelite test -model lenet_train_test.prototxt -weights {weights} -iterations {batches}\n"
        f"  caffelite evaluate -model lenet_train_test.prototxt -weights {weights}\n"
        "  caffelite time -model lenet_train_test.prototxt\n"
        "  caffelite train -solver lenet_solver.prototxt"
    )


def write_files(backend: str) -> None:
    """Put the prototxts, the databases and the class names in the working directory."""
    for prototxt in RESOURCES.glob("lenet_*.prototxt"):
        text = prototxt.read_bytes().replace(b"_lmdb", f"_{backend}".encode())
        write_bytes(prototxt.name, text.replace(b"LMDB", backend.upper().encode()))
    with np.load(RESOURCES / "fashion_mnist_sample.npz") as sample:
        classes = sample["classes"].tolist()
        write_bytes("labels.txt", "".join(f"{name}\n" for name in classes).encode())
        for part in "train", "test":
            images, labels = sample[f"{part}_images"], sample[f"{part}_labels"]
            convert_arrays(images, labels, f"{part}_{backend}", backend=backend, classes=classes)


def _empty_folder(wanted: Path) -> Path:
    wanted.mkdir(parents=True, exist_ok=True)
    if not any(wanted.iterdir()):
        return wanted
    fresh = next(folder for n in itertools.count(2) if not (folder := wanted / f"run-{n}").exists())
    fresh.mkdir()
    return fresh
