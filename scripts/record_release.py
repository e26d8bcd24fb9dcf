"""Have a release write one of each file that it stores, for later versions' tests to open.

    python scripts/record_release.py

Run it with the release installed. It makes tests/released/VERSION, with databases, a mean, snapshots and scales.
`seen.npz` holds what the release had in memory, by the keys that tests/released/test_released.py reads.
"""

from contextlib import chdir
from itertools import repeat
from pathlib import Path

import numpy as np

import caffelite
from caffelite.cli import main
from caffelite.data import writing
from caffelite.net.calibration import calibrate
from caffelite.net.scales_file import beside, write_scales

RELEASED = Path(__file__).resolve().parents[1] / "tests" / "released"
SNAPSHOT_AT = 5


def write_databases():
    images = np.random.default_rng(0).integers(256, size=(12, 2, 8, 8), dtype=np.uint8)
    labels = np.arange(len(images)) % 3
    for backend in "lmdb", "leveldb":
        with writing(backend, backend) as db:
            for image, label in zip(images, labels.tolist(), strict=True):
                db.append(image, label)
    main(["compute_image_mean", "lmdb", "mean.binaryproto"])
    return {"images": images, "labels": labels}


def state_of(solver, prefix):
    state = {f"{prefix}/history/{n}": blob.data.copy() for n, blob in enumerate(solver.history)}
    for name, blobs in solver.net.params.items():
        state |= {f"{prefix}/{name}/{n}": blob.data.copy() for n, blob in enumerate(blobs)}
    return state


def train(kind):
    """Take a snapshot, calibrate it, and go on to the end."""
    solver = caffelite.get_solver(f"../{kind}.prototxt")
    solver.step(SNAPSHOT_AT)
    weights = solver.snapshot()
    seen = state_of(solver, f"{kind}/snapshot")
    write_scales(beside(weights), calibrate("../net.prototxt", weights, repeat({}, 1)))
    for precision in "f32", "int8":
        net = caffelite.Net("../net.prototxt", caffelite.TEST, weights=weights, precision=precision)
        seen[f"{kind}/{precision}"] = net.forward(["fc"])["fc"]
    solver.step(solver.param.max_iter - SNAPSHOT_AT)
    seen[f"{kind}/end/scores"] = solver.test_nets[0].forward(["fc"])["fc"]
    return seen | state_of(solver, f"{kind}/end")


if __name__ == "__main__":
    (folder := RELEASED / caffelite.__version__).mkdir()
    with chdir(folder):
        np.savez_compressed("seen.npz", **write_databases(), **train("binary"), **train("hdf5"))
