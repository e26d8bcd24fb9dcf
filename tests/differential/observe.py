"""Running a net and noting what it holds. The same code drives caffelite and, as a script, BVLC Caffe.

A job is a folder with a `job.json` of `observe`'s arguments. The script takes one such folder on each line of its
input, writes `found.npz` and `log.txt` into it, and answers with an exit status. Its Python may be old.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np


def observe(caffe, definition, phase, passes, weights=None, classes=None):
    """Arrays by `KIND NAME`, after 0 passes (shapes only), 1 (forward) or 2 (forward and backward).

    Inputs are noise, and so are the parameters if there are no `weights`. An input that is named in `classes` holds
    whole numbers below its entry.
    """
    net, random = caffe.Net(definition, phase), np.random.RandomState(0)
    if not passes:
        return {f"shape {name}": np.array(list(blob.shape)) for name, blob in net.blobs.items()}
    for name in net.inputs:
        data = net.blobs[name].data
        limit = (classes or {}).get(name)
        data[...] = random.randint(limit, size=data.shape) if limit else random.normal(size=data.shape)
        if limit:
            data.flat[0] = limit - 1  # BVLC divides by zero if a Filter keeps nothing, or all labels are ignored
    if weights:
        net.copy_from(weights)
    parameters = {} if weights else _randomised_parameters(net, random)

    net.forward()
    found = {f"data {name}": blob.data.copy() for name, blob in {**net.blobs, **parameters}.items()}
    if passes > 1:
        net.backward()
        found.update({f"diff {name}": blob.diff.copy() for name, blob in parameters.items()})
    return found


def _randomised_parameters(net, random):
    parameters = {}
    for layer, blobs in net.params.items():
        kind = net.layer_dict[layer].type
        for number, blob in enumerate(blobs):
            shape = blob.data.shape
            fan = np.prod(shape[1:]) if kind not in ("Bias", "Scale", "Parameter") else 1
            blob.data[...] = (
                random.uniform(0.5, 2, shape) if kind == "BatchNorm" else random.normal(0, fan**-0.5, shape)
            )
            parameters[f"{layer}:{number}"] = blob
    return parameters


def _serve():
    import caffe

    for line in sys.stdin:
        if not os.fork():  # BVLC Caffe aborts on any error
            try:
                os.chdir(line.rstrip("\n"))
                log = os.open("log.txt", os.O_WRONLY | os.O_CREAT)
                os.dup2(log, 1)
                os.dup2(log, 2)
                np.savez("found.npz", **observe(caffe, **json.loads(Path("job.json").read_text())))
                os._exit(0)
            except Exception:
                traceback.print_exc()
                os._exit(1)
        print(os.wait()[1], flush=True)


if __name__ == "__main__":
    _serve()
