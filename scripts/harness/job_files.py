"""The nets that jobs have built in, and the files that a job needs besides its model."""

from pathlib import Path

import numpy as np
from PIL import Image

from caffelite import layers as L
from caffelite import to_proto
from caffelite.data import writing
from caffelite.net_spec import Top
from caffelite.proto import read_net, read_solver, write_text
from caffelite.proto.caffe_pb2 import DataParameter, NetParameter
from harness.engines import PROTOTXT
from harness.jobs import LABEL, PHOTO, SOLVER, Noise, Task
from harness.training_nets import CLASSES, convolution, pool, relu

PIXELS = {"mean_value": [128], "scale": 1 / 32}
"""From a record's bytes to the net's input."""


def fcn() -> NetParameter:
    """Six layers with weights, and a score for each class at each pixel."""
    images = _input(3, 112)
    x = pool(_convolutions(images, 32, count=2))
    scores = convolution(_convolutions(x, 64, count=2), CLASSES, 1)
    upsampling = {"num_output": CLASSES, "kernel_size": 4, "stride": 2, "bias_term": False}
    return to_proto(L.Crop(L.Deconvolution(scores, convolution_param=upsampling), images, offset=1))


def deep() -> NetParameter:
    """200 layers, so small that the time goes to starting them."""
    return to_proto(_convolutions(_input(8, 16), 8, count=100))


NETS = {"fcn": fcn, "deep": deep}


def _input(channels: int, side: int) -> Top:
    return L.Input(shape={"dim": [1, channels, side, side]})


def _convolutions(x: Top, outputs: int, count: int) -> Top:
    for _ in range(count):
        x = relu(convolution(x, outputs, 3, pad=1))
    return x


def write_photo(task: Task, photo: Path) -> None:
    """In BGR, and stretched to cover every shape."""
    *_, height, width = np.max(task.shapes, axis=0)
    np.save(PHOTO, np.asarray(Image.open(photo).convert("RGB").resize((width, height)))[..., ::-1])


def write_records(task: Task, backend: str) -> None:
    """An image and a map of labels for each shape, in two databases and for PyTorch in two archives."""
    noise = Noise(task.shapes)
    pixels = (noise.images(shape)[0] / PIXELS["scale"] + PIXELS["mean_value"] for shape in task.shapes)
    images = [image.clip(0, 255).astype(np.uint8) for image in pixels]
    labels = [noise.labels(shape)[0].astype(np.uint8) for shape in task.shapes]
    for name, arrays in ("images", images), ("labels", labels):
        np.savez(f"train_{name}", *arrays)
        with writing(name, backend) as db:
            for array in arrays:
                db.append(array, 0)


def write_solver(task: Task, backend: str | None = None) -> None:
    """SGD on a loss at each pixel. The net reads the databases of `write_records`, or without a backend its inputs."""
    param = read_solver("base_lr: 1e-3 lr_policy: 'fixed' momentum: 0.9 weight_decay: 5e-4 max_iter: 1000000000")
    source, *body = read_net(task.file(PROTOTXT)).param.layer
    layers = param.net_param.layer
    if backend:
        data = {"batch_size": 1, "backend": DataParameter.DB.Value(backend.upper())}
        for name, top, transform in ("images", task.input, PIXELS), ("labels", LABEL, {}):
            layers.add(name=name, type="Data", top=[top], data_param=data | {"source": name}, transform_param=transform)
    else:
        batch, _, *size = source.input_param.shape[0].dim
        layers.append(source)
        layers.add(name="labels", type="Input", top=[LABEL], input_param={"shape": [{"dim": [batch, 1, *size]}]})
    layers.extend(body)
    layers.add(name="loss", type="SoftmaxWithLoss", bottom=[task.outputs[0], LABEL], top=["loss"])
    write_text(SOLVER, param)
