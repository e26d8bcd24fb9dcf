"""Compare every blob of a forward pass with BVLC Caffe's, on the same weights and inputs.

An error is relative to the blob's largest value, and one above 1e-4 fails the run. CAFFELITE_BVLC must name an
installation of BVLC Caffe, with pycaffe in bin/python.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness.models import Model, add_arguments, relative_error
from harness.processes import EngineError, python_of, run

from caffelite import CaffeError, io
from caffelite.cli.flags import positive
from caffelite.testing import WHOLE_NET

TOLERANCE = WHOLE_NET.of_peak


def photo_batch(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """The photo, with values from 0 to 1, as each image of a batch."""
    _, channels, *size = shape
    photo = io.resize_image(io.load_image(path, color=channels > 1), size)
    return np.broadcast_to(photo.transpose(2, 0, 1), shape)


def prepared(prototxt: Path, batch: int, scale: float, options: argparse.Namespace) -> Model:
    model = Model(prototxt, batch, options)
    inputs = {name: photo_batch(options.photo, x.shape) if options.photo else x for name, x in model.inputs.items()}
    model.feed({name: x * np.float32(scale) for name, x in inputs.items()})
    return model


def blob_errors(model: Model) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "blobs.npz")
        run(python_of("bvlc"), "-m", "harness.bvlc_blobs", model.folder, results, folder=model.folder)
        model.net.forward(**model.inputs)
        with np.load(results) as saved:
            names, blobs = saved["names"].tolist(), model.net.blobs
            if differing := set(names) ^ set(blobs):
                raise EngineError(f"only one of the two nets has the blobs {sorted(differing)}")
            return {name: relative_error(blobs[name].data, saved[f"arr_{n}"]) for n, name in enumerate(names)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--batch", type=positive, nargs="+", default=[1], help="one or more batch sizes")
    parser.add_argument("--photo", type=Path, help="an image to use as the input (default: random numbers)")
    parser.add_argument("--scale", type=float, nargs="+", default=[1], help="one or more factors for the input")
    options = parser.parse_args()
    if not python_of("bvlc"):
        parser.error("CAFFELITE_BVLC does not name a folder with bin/python in it")

    passed = True
    for prototxt, batch, scale in itertools.product(options.nets, options.batch, options.scale):
        try:
            errors = blob_errors(prepared(prototxt, batch, scale, options))
            worst = max(errors, key=errors.__getitem__)
            agrees, outcome = errors[worst] <= TOLERANCE, f"{errors[worst]:.1e} in '{worst}' of {len(errors)} blobs"
        except CaffeError as error:
            agrees, outcome = False, str(error)
        print(
            f"{'ok' if agrees else 'FAILED':6} {prototxt.stem}, batch {batch}, scale {scale:g}: {outcome}", flush=True
        )
        passed &= agrees
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
