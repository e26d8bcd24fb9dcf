"""Time caffelite.dnn against OpenCV 4's cv2.dnn, from a decoded image to detections.

    python scripts/benchmark_dnn.py photo.jpg deploy.prototxt yolo.cfg
    python scripts/benchmark_dnn.py photo.jpg det1.prototxt --pyramid

Weights are the file of the same name beside each net. A Caffe net without one gets random weights.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat, timeit

import cv2
import numpy as np
from harness.jobs import levels
from harness.processes import exit_with
from harness.tables import heading, row
from harness.weights import randomize

import caffelite
from caffelite import dnn
from caffelite.cli.flags import positive
from caffelite.formats.darknet import read_darknet
from caffelite.jit.compiler import loaded_functions
from caffelite.jit.target import thread_count

ZOOMS = 1, 0.83, 1.21, 0.64, 0.47, 1.45
"""The image's sizes for the pyramid."""


def prepare(definition: Path, scratch: str) -> tuple[tuple[str, str], tuple[int, ...]]:
    """The net's files, and the shape of its input."""
    darknet = definition.suffix == ".cfg"
    weights = definition.with_suffix(".weights" if darknet else ".caffemodel")
    net = read_darknet(definition, weights) if darknet else caffelite.Net(definition)
    if not weights.exists():
        randomize(net)
        net.save(weights := Path(scratch, weights.name))
    return (str(weights), str(definition)), net.blobs[net.inputs[0]].shape


def detect(module, net, image: np.ndarray, size: tuple[int, int], yolo: bool) -> object:
    scale, mean = (1 / 255, 0) if yolo else (1 / 128, 127.5)
    net.setInput(module.blobFromImage(image, scale, size, [mean] * 3, swapRB=yolo))
    outputs = net.forward(net.getUnconnectedOutLayersNames())
    if not yolo:
        return outputs
    rows = np.concatenate([output[output[:, 4] > 0.25] for output in outputs])
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    return module.NMSBoxes(boxes.tolist(), rows[:, 5:].max(axis=1).tolist(), 0.25, 0.45)


def best_times(runs: list[Callable[[], object]], rounds: int) -> np.ndarray:
    """In milliseconds. The engines take turns, so that a busy moment hits both."""
    return 1e3 * np.min([[min(repeat(run, repeat=5, number=1)) for run in runs] for _ in range(rounds)], axis=0)


def scan(module, net, image: np.ndarray) -> None:
    for size in levels(image.shape[1::-1]):
        detect(module, net, image, size, yolo=False)


def pyramid(nets: list, photo: np.ndarray, rounds: int) -> None:
    heading("Milliseconds a pyramid", "Image", "Levels", "Kernels loaded", "First time", "caffelite", "OpenCV")
    for zoom in ZOOMS:
        image = cv2.resize(photo, None, fx=zoom, fy=zoom)
        runs = [partial(scan, module, net, image) for module, net in nets]
        before, first = loaded_functions(), 1e3 * timeit(runs[0], "gc.enable()", number=1)
        loaded, (ours, theirs) = loaded_functions() - before, best_times(runs, rounds)
        size, count = "{1} x {0}".format(*image.shape), len(levels(image.shape[:2]))
        row(size, str(count), str(loaded), f"{first:.1f}", f"{ours:.2f}", f"{theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("nets", nargs="+", type=Path, metavar="NET")
    parser.add_argument("--pyramid", action="store_true", help="scan pyramids of the image at several sizes")
    parser.add_argument("--rounds", type=positive, default=10, help="turns of each engine (default: %(default)s)")
    options = parser.parse_args()
    caffelite.init_log(1)
    cv2.setNumThreads(thread_count())
    if not options.pyramid:
        heading("Milliseconds an image", "Net", "Input", "caffelite", "OpenCV", "Ratio")
    for definition in options.nets:
        with tempfile.TemporaryDirectory() as scratch:
            files, (_, channels, height, width) = prepare(definition, scratch)
            nets = [(module, module.readNet(*files)) for module in (dnn, cv2.dnn)]
        image = cv2.imread(options.image, cv2.IMREAD_GRAYSCALE if channels == 1 else cv2.IMREAD_COLOR)
        if options.pyramid:
            pyramid(nets, image, options.rounds)
            continue
        runs = [partial(detect, *pair, image, (width, height), definition.suffix == ".cfg") for pair in nets]
        ours, theirs = best_times(runs, options.rounds)
        row(definition.stem, f"{width} x {height}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    exit_with(main)
