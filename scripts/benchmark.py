"""Time nets in caffelite beside whichever other engines are installed, and print Markdown tables.

Every engine has its own process and computes in one precision, from NumPy arrays to NumPy arrays. They take turns, and
a time is the best of the rounds' medians. An engine whose output differs from caffelite's in float32 is reported and
not timed. For int8, every engine is calibrated on the very input, and has a scale for each channel of the weights.
BVLC Caffe takes part if CAFFELITE_BVLC names an installation of it, with pycaffe in bin/python.

A net is a prototxt, an ONNX model, or the name of a trained net on Hugging Face: microsoft/resnet-50,
timm/resnet18.a1_in1k or timm/mobilenetv2_100.ra_in1k. caffelite imports an ONNX model, and its rivals get the original.
Give trained nets a --photo, since the time depends on the zeros that ReLUs leave.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from harness import pretrained
from harness.engines import ENGINES, LINEUPS
from harness.models import ImportedModel, Model, add_arguments, check
from harness.processes import Worker, exit_with, python_of
from harness.tables import OURS, Figures, cells, heading, row, speedup

from caffelite import CaffeError
from caffelite.cli.flags import positive
from caffelite.jit.target import thread_count

TOLERANCES = {"f32": 1e-3, "bf16": 0.05, "int8": 0.25}
"""Of an output's largest value. In f32, Winograd's rounding passes and 16-bit arithmetic does not. The others allow for
the noise that a deep net of random weights gathers and its Softmax magnifies. An unrelated output is off by about 1."""


def measure(net: Path, options: argparse.Namespace) -> Figures:
    model = ImportedModel(net, options) if net.suffix == ".onnx" else Model(net, options.batch, options)
    precision = options.precision
    if options.photo:
        model.feed_photo(options.photo, options.mean, options.scale)
    expected = model.net.forward(**model.inputs)
    figures: Figures = {}
    workers: dict[str, Worker] = {}

    @contextmanager
    def dropping_on_failure(engine: str) -> Iterator[None]:
        try:
            yield
        except CaffeError as error:
            print(f"{net.stem}: {ENGINES[engine].title} failed: {error}", file=sys.stderr)
            workers.pop(engine, None)
            figures.pop(engine, None)

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for engine in options.engines:
            with dropping_on_failure(engine):
                model.file(LINEUPS[precision][engine].model)
                worker = Worker(engine, precision, model.folder, list(expected), options.threads, Path(scratch))
                workers[engine] = stack.enter_context(worker)
                figures[engine] = worker.answer()
                figures[engine]["error"] = 100 * check(worker.results, list(expected.values()), TOLERANCES[precision])
        for _ in range(options.rounds):
            for engine, worker in list(workers.items()):
                with dropping_on_failure(engine):
                    timed = worker.time(options.seconds)
                    figures[engine] |= timed | {"ms": min(timed["ms"], figures[engine].get("ms", np.inf))}
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--photo", type=Path, help="the input (default: noise)")
    parser.add_argument(
        "--mean", type=float, nargs=3, default=pretrained.MEAN, metavar=("B", "G", "R"), help="default: ImageNet's"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the photo less its mean (default: 1)")
    parser.add_argument("--precision", choices=LINEUPS, default="f32", help="default: %(default)s")
    parser.add_argument("--threads", type=positive, default=thread_count(), help="default: %(default)s")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="caffelite's rivals (default: all installed)")
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each engine (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--startup", action="store_true", help="also show the time to a first result, and peak memory")
    options = parser.parse_args()
    if missing := [engine for engine in options.engines or () if not python_of(engine)]:
        parser.error(f"not installed: {', '.join(missing)}")
    lineup = LINEUPS[options.precision]
    if unable := [engine for engine in options.engines or () if engine not in lineup]:
        parser.error(f"not run in {options.precision}: {', '.join(unable)}")
    options.engines = list(dict.fromkeys([OURS, *(options.engines or filter(python_of, lineup))]))
    return options


def main() -> int:
    options = parse_arguments()
    engines, nets = options.engines, []
    setting = f"{options.precision}, batch {options.batch}, threads {options.threads}"
    setting += f", on {options.photo.name}" if options.photo else ""
    columns = "Net", *(ENGINES[engine].title for engine in engines)
    heading(f"Milliseconds a pass ({setting})", *columns, "Fastest rival / ours")
    for net in options.nets:
        name = net.as_posix()
        path = pretrained.converted(name, options.cache) if name in pretrained.NETS else net
        figures = measure(path, options)
        nets.append((path.stem, figures))
        row(path.stem, *cells(figures, engines, "ms"), f"{ratio:.2f}x" if (ratio := speedup(figures)) else "-")
    if ratios := [ratio for _, figures in nets if (ratio := speedup(figures))]:
        row("Geometric mean", *[""] * len(engines), f"{geometric_mean(ratios):.2f}x")
    titles = {} if options.precision == "f32" else {"error": "Error against f32, in % of the largest output"}
    if options.startup:
        titles |= {"first_result": "Seconds from import to the first result (code cached)"}
        titles |= {"peak_mb": "Peak memory, MB"}
    for key, title in titles.items():
        heading(title, *columns)
        for name, figures in nets:
            row(name, *cells(figures, engines, key))
    return int(any(OURS not in figures for _, figures in nets))


if __name__ == "__main__":
    exit_with(main)
