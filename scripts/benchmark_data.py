"""Time convert_imageset and the Data layer, beside BVLC Caffe if CAFFELITE_BVLC names an installation of it.

The images are 500x375 JPEG files, stored at 256x256. A conversion is timed as a whole command, start-up included. The
Data layer crops to 227, mirrors and subtracts a mean image. The engines take turns; a rate is the best of the rounds.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from harness.engines import PYCAFFE
from harness.processes import exit_with, python_of, run
from harness.tables import heading, row
from PIL import Image

from caffelite.cli.flags import positive

RESIZE = "-resize_height", 256, "-resize_width", 256
RECORDS = {"raw": (), "JPEG": ("-encode_type", "jpg")}
NET = """layer {{
  name: "data" type: "Data" top: "data" top: "label"
  data_param {{ source: "{source}" backend: LMDB batch_size: 64 }}
  transform_param {{ crop_size: 227 mirror: true mean_file: "mean.binaryproto" }}
}}"""
# It runs in each engine's own Python. The first passes empty the queue of prefetched batches.
READER = """
import sys, time, {module} as caffe
net = caffe.Net("net.prototxt", caffe.TRAIN)
for _ in range(8):
    net.forward()
start, images = time.perf_counter(), 0
while time.perf_counter() - start < float(sys.argv[1]):
    images += len(net.forward()["data"])
with open("rate", "w") as file:
    print(images / (time.perf_counter() - start), file=file)
"""


def make_images(folder: Path, count: int) -> None:
    """Noise with detail at every scale, which compresses about as well as a photo."""
    noise, files = np.random.default_rng(0), min(count, 50)
    for number in range(files):
        octaves = [Image.fromarray(noise.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 16, 64, 256)]
        pixels = np.average([image.resize((500, 375)) for image in octaves], axis=0, weights=[4, 3, 2, 1])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=95)
    (folder / "list.txt").write_text("".join(f"{n % files}.jpg {n % 10}\n" for n in range(count)))


def tool(engine: str, name: str) -> list[object]:
    return [python_of(engine).with_name(name)] if engine == "bvlc" else [sys.executable, "-m", "caffelite", name]


def convert(engine: str, folder: Path, kind: str) -> float:
    """Seconds to make the database `kind`."""
    shutil.rmtree(folder / kind, ignore_errors=True)
    start = perf_counter()
    run(*tool(engine, "convert_imageset"), *RESIZE, *RECORDS[kind], "./", "list.txt", kind, folder=folder)
    return perf_counter() - start


def read(engine: str, folder: Path, kind: str, seconds: float) -> float:
    """Images a second."""
    (folder / "net.prototxt").write_text(NET.format(source=kind))
    run(python_of(engine), "-c", READER.format(module=PYCAFFE[engine]), seconds, folder=folder)
    return float((folder / "rate").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=positive, default=2000, help="to convert (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each engine (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.5, help="of reading in a turn (default: %(default)s)")
    options = parser.parse_args()

    turns = list(filter(python_of, PYCAFFE)) * options.rounds

    def report(work: str, rates: list[float]) -> None:
        best = dict(sorted(zip(turns, rates, strict=True)))
        ours, theirs = best["caffelite"], best.get("bvlc")
        row(work, f"{ours:,.0f}", *((f"{theirs:,.0f}", f"{ours / theirs:.2f}x") if theirs else "--"))

    heading("Images a second", "Work", "caffelite", "BVLC", "Ratio")
    with tempfile.TemporaryDirectory() as scratch:
        make_images(folder := Path(scratch), options.images)
        report("convert_imageset", [options.images / convert(engine, folder, "raw") for engine in turns])
        convert("caffelite", folder, "JPEG")
        run(*tool("caffelite", "compute_image_mean"), "raw", "mean.binaryproto", folder=folder)
        for kind in RECORDS:
            report(f"Data layer, {kind} records", [read(engine, folder, kind, options.seconds) for engine in turns])


if __name__ == "__main__":
    exit_with(main)
