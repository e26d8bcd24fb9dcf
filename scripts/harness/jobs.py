"""What programs do with inputs of changing size, written once for all the engines that have the interface.

A job takes a task and an engine's name, loads the net, and returns its step: the work for one shape of the input.
A step returns arrays on which all engines must agree. Jobs run in a folder that `benchmark_sizes` has laid out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from harness.engines import ENGINES, ONNX_DYNAMIC, PROTOTXT, PYCAFFE, WEIGHTS

if TYPE_CHECKING:
    Shape = tuple[int, ...]
    Step = Callable[[Shape], list[np.ndarray]]

TASK, SOLVER, PHOTO = "task.json", "solver.prototxt", "photo.npy"
LABEL = "label"


class Task(NamedTuple):
    job: str
    folder: str
    """The model's."""
    input: str
    outputs: list[str]
    layer: str
    """Where a dream ends."""
    shapes: list[Shape]
    threads: int

    def file(self, name: str) -> str:
        return str(Path(self.folder, name))


class Noise:
    """Images of any shape, as views of one array, so that making them takes none of the time."""

    def __init__(self, shapes: list[Shape]) -> None:
        self._pixels = np.random.default_rng(0).standard_normal(max(map(math.prod, shapes)), np.float32)
        self._signs = (self._pixels > 0).astype(np.float32)

    def images(self, shape: Shape) -> np.ndarray:
        return self._pixels[: math.prod(shape)].reshape(shape)

    def labels(self, shape: Shape) -> np.ndarray:
        """For one image, the signs of its first channel: a net can learn them, so the loss shows that it trains."""
        batch, _, height, width = shape
        return self._signs[: batch * height * width].reshape(batch, 1, height, width)


def _net(task: Task, engine: str, prototxt: str | None = None):
    caffe = __import__(PYCAFFE[engine])
    return caffe.Net(prototxt or task.file(PROTOTXT), caffe.TEST, weights=task.file(WEIGHTS))


def _fill(blob, array: np.ndarray) -> None:
    blob.reshape(*array.shape)
    blob.data[...] = array


def _infer(net, task: Task, images: np.ndarray) -> list[np.ndarray]:
    net.blobs[task.input].reshape(*images.shape)
    results = net.forward(**{task.input: images})
    return [results[name] for name in task.outputs]


def forward(task: Task, engine: str) -> Step:
    noise = Noise(task.shapes)
    if engine in PYCAFFE:
        net = _net(task, engine)
        return lambda shape: _infer(net, task, noise.images(shape))
    run = ENGINES[engine].load(Path(task.folder), task.outputs, task.threads, file=ONNX_DYNAMIC)
    return lambda shape: run({task.input: noise.images(shape)})


def levels(size: tuple[int, int]) -> list[tuple[int, int]]:
    """The sizes at which MTCNN scans a photo for faces of 20 pixels and more."""
    sizes, scale = [], 12 / 20
    while min(size) * scale >= 12:
        sizes.append((math.ceil(size[0] * scale), math.ceil(size[1] * scale)))
        scale *= 0.709
    return sizes


def pyramid(task: Task, engine: str) -> Step:
    scan = forward(task, engine)
    # Copies, because BVLC Caffe's results are views that its next pass overwrites.
    return lambda shape: [result.copy() for size in levels(shape[2:]) for result in scan((*shape[:2], *size))]


def dream(task: Task, engine: str) -> Step:
    """Five steps of gradient ascent on the image. It returns the first gradient, since rounding grows in the others."""
    definition = re.sub(r"force_backward: \w+", "", Path(task.file(PROTOTXT)).read_text())
    Path("dream.prototxt").write_text(f"force_backward: true\n{definition}")
    net, noise = _net(task, engine, "dream.prototxt"), Noise(task.shapes)
    image, features = net.blobs[task.input], net.blobs[net.top_names[task.layer][0]]

    def ascend():
        net.forward(end=task.layer)
        features.diff[...] = features.data
        net.backward(start=task.layer)
        direction = image.diff / np.abs(image.diff).mean()
        image.data[...] += 0.02 * direction
        return direction

    def step(shape):
        _fill(image, noise.images(shape))
        return [ascend() for _ in range(5)][:1]

    return step


def _in_parts(task: Task, engine: str, *, from_input: bool) -> Step:
    """One call of `forward` for each layer, which ends there."""
    net, noise = _net(task, engine), Noise(task.shapes)
    names = list(net.layer_dict)

    def step(shape):
        _fill(net.blobs[task.input], noise.images(shape))
        for name in names:
            net.forward(start=None if from_input else name, end=name)
        return [net.blobs[name].data.copy() for name in task.outputs]

    return step


def layers(task: Task, engine: str) -> Step:
    return _in_parts(task, engine, from_input=False)


def prefixes(task: Task, engine: str) -> Step:
    return _in_parts(task, engine, from_input=True)


def load(task: Task, engine: str) -> Step:
    noise = Noise(task.shapes)
    return lambda shape: _infer(_net(task, engine), task, noise.images(shape))


def detect(task: Task, engine: str) -> Step:
    """From a corner of the photo to an SSD's outputs."""
    if engine == "opencv":
        import cv2
        from cv2 import dnn

        cv2.setNumThreads(task.threads)
    else:
        from caffelite import dnn
    net, photo = dnn.readNetFromCaffe(task.file(PROTOTXT), task.file(WEIGHTS)), np.load(PHOTO)
    outputs = net.getUnconnectedOutLayersNames()

    def step(shape):
        _, channels, height, width = shape
        net.setInput(dnn.blobFromImage(photo[:height, :width, :channels], 1 / 128, mean=[127.5] * 3))
        return [_best_score(result) if result.shape[-1] == 7 else result for result in net.forward(outputs)]

    return step


def _best_score(detections: np.ndarray) -> np.ndarray:
    """The rest of a DetectionOutput may differ, since OpenCV's PriorBox keeps the steps of the first frame's size."""
    return detections[..., 2].max(initial=0)


def _solver(task: Task, engine: str):
    solver = __import__(PYCAFFE[engine]).get_solver(SOLVER)
    solver.net.copy_from(task.file(WEIGHTS))
    return solver


def train_on_arrays(task: Task, engine: str) -> Step:
    solver, noise = _solver(task, engine), Noise(task.shapes)
    blobs = solver.net.blobs

    def step(shape):
        _fill(blobs[task.input], noise.images(shape))
        _fill(blobs[LABEL], noise.labels(shape))
        solver.step(1)
        return [blobs["loss"].data.copy()]

    return step


def train_on_records(task: Task, engine: str) -> Step:
    """The records have the task's shapes, in their order."""
    if engine == "pytorch":
        from caffelite.proto import read_solver
        from harness.pytorch import RaggedTrainer

        solver = RaggedTrainer(read_solver(SOLVER), compiled=False)
    else:
        solver = _solver(task, engine)

    def step(shape):
        solver.step(1)
        return [np.array(solver.loss)]

    return step


class Job(NamedTuple):
    title: str
    """What one step is."""
    start: Callable[[Task, str], Step]
    rivals: tuple[str, ...]
    sizes: str | None
    """The default ranges of batch, height and width. None is the net's own size."""
    steps: int
    repeats: bool = True
    """Whether the same sizes are also timed when they repeat."""
    tolerance: float = 1e-3
    """Of a result's largest value."""


JOBS = {
    "stream": Job("a pass at a new size", forward, ("onnxruntime", "openvino"), "1x96-320x96-320", 200),
    "lmdb": Job("a training step from an LMDB", train_on_records, ("pytorch",), "1x64-160x64-160", 200, repeats=False),
    "leveldb": Job(
        "a training step from a LevelDB", train_on_records, ("pytorch",), "1x64-160x64-160", 200, repeats=False
    ),
    "train": Job("a training step at a new size", train_on_arrays, ("bvlc",), "1x64-160x64-160", 100),
    "pyramid": Job("a face pyramid over a new photo", pyramid, ("bvlc",), "1x200-400x200-400", 50),
    "batches": Job("a pass at a new batch size", forward, ("bvlc",), "1-23x67x67", 23),
    # Where rounding tips a ReLU or a maximum the other way, a patch of the gradient differs.
    "dream": Job("five steps of deep dream at a new size", dream, ("bvlc",), "1x160-320x160-320", 10, tolerance=0.1),
    "layers": Job("a pass, one layer at a time", layers, ("bvlc",), None, 50, repeats=False),
    "prefixes": Job("forward(end=k) for every layer k, the first time", prefixes, ("bvlc",), None, 1),
    "load": Job("loading a net and running it once", load, ("bvlc",), None, 10, repeats=False),
    "dnn": Job("an SSD in dnn at a new frame size", detect, ("opencv",), "1x300-500x300-500", 100),
    "memory": Job("a pass at a new size", forward, (), "1-4x12-180x12-180", 100_000, repeats=False),
}
