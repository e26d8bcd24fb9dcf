"""Save every blob of one forward pass of BVLC Caffe: `python -m harness.bvlc_blobs FOLDER RESULTS`."""

import sys
from pathlib import Path

import numpy as np

import caffe
from harness.engines import INPUTS, PROTOTXT, WEIGHTS

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    net = caffe.Net(str(folder / PROTOTXT), caffe.TEST, weights=str(folder / WEIGHTS))
    net.forward(**np.load(folder / INPUTS))
    np.savez(sys.argv[2], *[blob.data for blob in net.blobs.values()], names=list(net.blobs))
