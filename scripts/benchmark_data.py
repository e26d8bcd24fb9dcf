"""Time the converters and the Data layer, beside BVLC Caffe if CAFFELITE_BVLC names an installation of it.

The images are 500x375 JPEG or PNG files, stored at 256x256. A conversion is a whole command, start-up included.
The Data layer crops those to 227, mirrors and subtracts a mean image. Small records are noise, and are only scaled.
AnnotatedData reads JPEG records with three boxes each, and augments them as SSD and MobileNet-SSD are trained.
The engines take turns; a rate is the best of the rounds.
"""

import argparse
import io
import json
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
from caffelite.data import writing
from caffelite.proto.caffe_pb2 import AnnotatedDatum

RESIZE = "-resize_height", 256, "-resize_width", 256
FILES = "jpeg", "png"
RECORDS = {"raw": (), "JPEG": ("-encode_type", "jpg")}
NET = """layer {{
  name: "data" type: "Data" top: "data" top: "label"
  data_param {{ source: "{source}" backend: LMDB batch_size: 64 }}
  transform_param {{ {transform} }}
}}"""
AUGMENTING, SCALING = 'crop_size: 227 mirror: true mean_file: "mean.binaryproto"', "scale: 0.00390625"
SMALL = {"1x28x28 bytes": ((1, 28, 28), np.uint8), "3x32x32 bytes": ((3, 32, 32), np.uint8)}
SMALL["64 floats"] = (64, 1, 1), np.float32
DETECTION = {"500x375 to 300x300": ((500, 375), 300), "96x96": ((96, 96), 96)}
SSD_NET = """layer {{
  name: "data" type: "AnnotatedData" top: "data" top: "label"
  data_param {{ source: "{source}" batch_size: 24 }}
  transform_param {{
    scale: 0.007843 mirror: true mean_value: 127.5
    resize_param {{ height: {side} width: {side} interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }}
    distort_param {{
      brightness_prob: 0.5 brightness_delta: 32 contrast_prob: 0.5 contrast_lower: 0.5 contrast_upper: 1.5
      hue_prob: 0.5 hue_delta: 18 saturation_prob: 0.5 saturation_lower: 0.5 saturation_upper: 1.5
    }}
    expand_param {{ prob: 0.5 max_expand_ratio: 4 }}
    emit_constraint {{ emit_type: CENTER }}
  }}
  annotated_data_param {{ batch_sampler {{ max_sample: 1 max_trials: 1 }} {samplers} }}
}}"""
SAMPLERS = " ".join(
    "batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } "
    f"sample_constraint {{ {bound} }} max_sample: 1 max_trials: 50 }}"
    for bound in [*(f"min_jaccard_overlap: 0.{n}" for n in (1, 3, 5, 7, 9)), "max_jaccard_overlap: 1"]
)
# It runs in each engine's own Python. The first passes empty the queue of prefetched batches.
READER = """
import sys, time, {module} as caffe
net = caffe.Net("net.prototxt", caffe.TRAIN)
for _ in range(80):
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
        for ending in FILES:
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.{ending}", quality=95)
    for ending in FILES:
        (folder / f"{ending}.txt").write_text("".join(f"{n % files}.{ending} {n % 10}\n" for n in range(count)))


def make_annotations(folder: Path, count: int, boxes: int = 500_000) -> None:
    """A VOC file with three boxes for each listed image, and a COCO file with `boxes` in all, each with a polygon."""
    noise, names = np.random.default_rng(0), [f"{number}.jpeg" for number in range(count)]
    (labelled := folder / "labelled").mkdir()
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>400</xmax><ymax>300</ymax>"
    template = f"<object><name>class {{}}</name><difficult>0</difficult><bndbox>{corners}</bndbox></object>"
    for name, line in zip(names, (folder / "jpeg.txt").read_text().splitlines(), strict=True):
        (labelled / name).hardlink_to(folder / line.split()[0])
        objects = "".join(template.format(*row) for row in noise.integers(80, size=(3, 3)))
        (labelled / name).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")
    coco = {
        "images": [{"id": number, "file_name": name, "width": 500, "height": 375} for number, name in enumerate(names)],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(80)],
        "annotations": [
            {"id": n, "image_id": n % count, "category_id": n % 80, "bbox": row[:4], "segmentation": [row[4:]]}
            for n, row in enumerate(noise.uniform(1, 180, (boxes, 20)).round(2).tolist())
        ],
    }
    (folder / "coco.json").write_text(json.dumps(coco))


def make_small(path: Path, shape: tuple[int, ...], dtype: type) -> None:
    with writing(path) as db:
        for number, record in enumerate(np.random.default_rng(0).integers(256, size=(20_000, *shape), dtype=np.uint8)):
            db.append(record.astype(dtype), number % 10)


def make_annotated(path: Path, size: tuple[int, int]) -> None:
    """From the PNG files beside `path`."""
    random = np.random.default_rng(0)
    with writing(path) as db:
        for number, picture in enumerate(sorted(path.parent.glob("*.png"))):
            Image.open(picture).resize(size).save(file := io.BytesIO(), "JPEG", quality=95)
            record = AnnotatedDatum(datum={"data": file.getvalue(), "encoded": True}, type=AnnotatedDatum.BBOX)
            for label, ((left, top), (right, bottom)) in enumerate(np.sort(random.random((3, 2, 2)), axis=1), 1):
                box = {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom}
                record.annotation_group.add(group_label=label).annotation.add(bbox=box)
            db.put(str(number), record.SerializeToString())


def tool(engine: str, name: str) -> list[object]:
    return [python_of(engine).with_name(name)] if engine == "bvlc" else [sys.executable, "-m", "caffelite", name]


def convert(engine: str, folder: Path, kind: str, ending: str = "jpeg") -> float:
    """Seconds to make the database `kind` from the files with this ending."""
    shutil.rmtree(folder / kind, ignore_errors=True)
    start = perf_counter()
    run(*tool(engine, "convert_imageset"), *RESIZE, *RECORDS[kind], "./", f"{ending}.txt", kind, folder=folder)
    return perf_counter() - start


def convert_boxes(folder: Path, *annotations: str) -> float:
    """Seconds to make a detector's database that holds the files as they are."""
    shutil.rmtree(folder / "boxes", ignore_errors=True)
    start = perf_counter()
    run(*tool("caffelite", "convert_annoset"), "-encoded", "labelled", *annotations, "boxes", folder=folder)
    return perf_counter() - start


def read(engine: str, folder: Path, net: str, seconds: float) -> float:
    """Images a second."""
    (folder / "net.prototxt").write_text(net)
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
        for ending in FILES:
            rates = [options.images / convert(engine, folder, "raw", ending) for engine in turns]
            report(f"convert_imageset from {ending.upper()}", rates)
        make_annotations(folder, options.images)
        for source, annotations in {"VOC, 3 boxes each": (), "COCO, 500,000 boxes in all": ("coco.json",)}.items():
            seconds = min(convert_boxes(folder, *annotations) for _ in range(options.rounds))
            row(f"convert_annoset from {source}", f"{options.images / seconds:,.0f}", *"--")
        convert("caffelite", folder, "JPEG")
        run(*tool("caffelite", "compute_image_mean"), "raw", "mean.binaryproto", folder=folder)
        for kind in RECORDS:
            net = NET.format(source=kind, transform=AUGMENTING)
            report(f"Data layer, {kind} records", [read(engine, folder, net, options.seconds) for engine in turns])
        for kind, (shape, dtype) in SMALL.items():
            make_small(folder / kind, shape, dtype)
            net = NET.format(source=kind, transform=SCALING)
            report(f"Data layer, {kind}", [read(engine, folder, net, options.seconds) for engine in turns])
        for kind, (size, side) in DETECTION.items():
            make_annotated(folder / kind, size)
            net = SSD_NET.format(source=kind, side=side, samplers=SAMPLERS)
            rate = max(read("caffelite", folder, net, options.seconds) for _ in range(options.rounds))
            row(f"AnnotatedData, {kind}", f"{rate:,.0f}", *"--")


if __name__ == "__main__":
    exit_with(main)
