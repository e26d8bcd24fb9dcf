"""Gradients after a write between the forward and the backward pass. BVLC's Python runs this file too."""

import json
import sys

import numpy as np


def gradients(caffe, path, labels, overwritten):
    """The diffs of the inputs and parameters. `overwritten` is a blob's name, or the number of a parameter."""
    random, net = np.random.RandomState(0), caffe.Net(path, caffe.TRAIN)
    parameters = list(net.params.get("it", []))

    def fill(blob, is_label=False):
        shape = blob.data.shape
        least = 0.2 if blob in parameters else -2  # a variance must be positive
        blob.data[...] = random.randint(2, size=shape) if is_label else random.uniform(least, 2, shape)

    for name in net.inputs:
        fill(net.blobs[name], name in labels)
    for blob in parameters:
        fill(blob)
    net.forward()
    seed = random.normal(size=net.blobs["y"].diff.shape)
    if isinstance(overwritten, int):
        fill(parameters[overwritten])
    elif overwritten:
        fill(net.blobs[overwritten], overwritten in labels)
    net.blobs["y"].diff[...] = seed
    net.backward()
    blobs = [net.blobs[name] for name in net.inputs if name not in labels] + parameters
    return np.concatenate([blob.diff.ravel() for blob in blobs])


if __name__ == "__main__":
    import caffe

    json.dump([gradients(caffe, *job).tolist() for job in json.load(sys.stdin)], sys.stdout)
