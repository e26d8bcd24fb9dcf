"""Record what BVLC Caffe computes for the nets in tests/golden. Run it with a Python that has BVLC's pycaffe:

    python scripts/record_golden.py [NET.prototxt ...]

Beside each NET.prototxt it writes NET.train.npz and NET.test.npz. Their keys are `given/KIND/NAME` for what was set
before one forward and one backward pass, and `found/KIND/NAME` for what was there afterwards. KIND is `data` or `diff`,
and NAME is a blob's name, or `LAYER:N` for a parameter.
"""

import sys
from pathlib import Path

import numpy as np

import caffe

GOLDEN = Path(__file__).resolve().parent.parent / "tests" / "golden"


def record(definition, phase):
    net, random = caffe.Net(str(definition), phase), np.random.RandomState(0)
    blobs, given = dict(net.blobs), {}
    for name in net.inputs:
        shape = blobs[name].data.shape
        given["data", name] = random.randint(3, size=shape) if name == "label" else random.normal(size=shape)
    for name in net.outputs:
        if blobs[name].data.ndim > 1:
            given["diff", name] = random.normal(size=blobs[name].data.shape)
    for layer, parameters in net.params.items():
        for number, blob in enumerate(parameters):
            name, shape = f"{layer}:{number}", blob.data.shape
            blobs[name] = blob
            if net.layer_dict[layer].type == "BatchNorm":
                given["data", name] = random.uniform(0.5, 2, shape)
            else:
                given["data", name] = random.normal(size=shape) / np.sqrt(blob.count / shape[0])

    for (kind, name), values in given.items():
        getattr(blobs[name], kind)[...] = values
    arrays = {f"given/{kind}/{name}": getattr(blobs[name], kind).copy() for kind, name in given}
    net.forward()
    net.backward()
    for name, blob in blobs.items():
        arrays.update({f"found/data/{name}": blob.data.copy(), f"found/diff/{name}": blob.diff.copy()})
    return arrays


if __name__ == "__main__":
    for path in [Path(argument) for argument in sys.argv[1:]] or sorted(GOLDEN.glob("*.prototxt")):
        for suffix, phase in (".train.npz", caffe.TRAIN), (".test.npz", caffe.TEST):
            np.savez_compressed(path.with_suffix(suffix), **record(path, phase))
