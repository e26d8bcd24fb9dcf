"""Time one-layer nets through pycaffe's interface: `python -m harness.layer_worker MODULE FOLDER SECONDS`.

FOLDER holds the nets and jobs.json, and receives times.json. MODULE is caffe or caffelite.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

from harness.worker import median_ms

caffe = importlib.import_module(sys.argv[1])
WARM_UP = 4


class Idle(caffe.Layer):
    """Costs only its calls."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        pass

    def backward(self, top, propagate_down, bottom):
        pass


class Doubling(Idle):
    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff


def measure(prototxt, direction, limits, seconds):
    """`limits` gives the inputs that are whole numbers, each with its bound."""
    net, random = caffe.Net(str(prototxt), caffe.TRAIN), np.random.RandomState(0)
    for name in net.inputs:
        shape = net.blobs[name].data.shape
        values = random.randint(limits[name], size=shape) if name in limits else random.uniform(0.1, 1, shape)
        net.blobs[name].data[...] = values
    if net.layers[0].type == "MemoryData":
        data = np.ones(net.blobs["y0"].data.shape, np.float32)
        net.set_input_arrays(data, np.ones(len(data), np.float32))
    for name in net.forward():
        net.blobs[name].diff[...] = 1
    run = getattr(net, direction)
    for _ in range(WARM_UP):
        run()
    return median_ms(lambda _: run(), None, seconds)


if __name__ == "__main__":
    folder, seconds = Path(sys.argv[2]), float(sys.argv[3])
    jobs = json.loads((folder / "jobs.json").read_text())
    times = [measure(folder / name, direction, limits, seconds) for name, direction, limits in jobs]
    (folder / "times.json").write_text(json.dumps(times))
