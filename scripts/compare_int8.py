"""How often int8 changes a trained net's answers on random crops of photos, by way of calibrating. Prints Markdown.

Without --yolo the net is ResNet-18 from Hugging Face, beside ONNX Runtime's calibrations. With it, the figures are a
Darknet detector's boxes, on the crops and on one whole photo. The crops to calibrate on are never those to test on.
"""

import argparse
import contextlib
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import pretrained
from harness.models import CACHE
from harness.tables import heading, row
from PIL import Image

from caffelite import Net, io
from caffelite.cli.flags import positive
from caffelite.formats import export_onnx
from caffelite.formats.darknet import translate_darknet
from caffelite.net.calibration import calibrate
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.tools.answers import Boxes
from caffelite.tools.equalization import equalize
from caffelite.tools.sensitivity import rank_layers

RESNET = "timm/resnet18.a1_in1k"
THRESHOLD = 0.25  # Darknet's own
SMALLEST_CROP = 0.4  # of a photo's shorter side

SETTINGS = {
    "Extremes, symmetric, weights to nearest": {"method": "extremes", "asymmetric": False, "error_diffusion": False},
    "`-method extremes`": {"method": "extremes"},
    "`-method percentile`": {"method": "percentile"},
    "The default": {},
    "`-equalize`": {"equalizes": True},
    "`-equalize -find_float 5`": {"equalizes": True, "floats": 5},
}

Batches = list[dict[str, np.ndarray]]


def crops(paths: Sequence[Path], size: int, count: int, seed: int) -> Iterator[np.ndarray]:
    """Squares from each photo in turn, as (1, 3, size, size) in RGB from 0 to 255."""
    photos, random = [Image.open(path).convert("RGB") for path in paths], np.random.default_rng(seed)
    for number in range(count):
        photo = photos[number % len(photos)]
        side = min(photo.size) * random.uniform(SMALLEST_CROP, 1)
        left, top = (random.uniform(0, length - side) for length in photo.size)
        crop = photo.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        yield np.asarray(crop, np.float32).transpose(2, 0, 1)[None]


def in_int8(
    model: NetParameter | Path, weights: Path | None, data: Batches, equalizes=False, floats=0, **options
) -> Net:
    exact = Net(model, weights=weights)
    if equalizes:
        equalize(exact, data)
    content = exact.to_proto().SerializeToString()
    scales = calibrate(model, content, data, **options)
    if floats:
        costliest = rank_layers(exact, scales, data)[:floats]
        scales = replace(scales, in_float=[layer for trial in costliest for layer in trial.layers])
    return Net(model, weights=content, precision="int8", scales=scales)


def scores_of(net: Net) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    return lambda batch: net.forward(**batch)[net.outputs[0]].ravel().copy()


def in_onnx_runtime(net: Net, data: Batches, method: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    import onnxruntime
    from harness.quantize_onnx import quantize

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # or each session's threads would spin through the others' turns
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        exact, quantized = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
        export_onnx(net, exact)
        quantize(exact, data, quantized, method)
        session = onnxruntime.InferenceSession(quantized, options)
    return lambda batch: session.run(None, batch)[0].ravel()


def sign_test(wins: int, losses: int) -> float:
    """The chance of a split at least as uneven, if neither side is better: McNemar's exact test."""
    tail = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return min(2 * tail / 2 ** (wins + losses), 1)


def compare_classifiers(options: argparse.Namespace) -> None:
    model = pretrained.converted(RESNET, options.cache)
    weights = model.with_suffix(".caffemodel")
    exact, mean = Net(model, weights=weights), np.float32(pretrained.MEAN).reshape(3, 1, 1)

    def batches(count: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
        return ({exact.inputs[0]: (x[:, ::-1] - mean).copy()} for x in crops(options.photos, 224, count, seed))

    data = list(batches(options.calibrate, options.seed))
    rivals = {f"ONNX Runtime, {way}": in_onnx_runtime(exact, data, way) for way in ("MinMax", "Entropy", "Percentile")}
    runs = rivals | {name: scores_of(in_int8(model, weights, data, **settings)) for name, settings in SETTINGS.items()}
    changes, noise, signal = {name: [] for name in runs}, dict.fromkeys(runs, 0.0), 0.0
    for batch in batches(options.test, options.seed + 1):
        wanted = scores_of(exact)(batch)
        signal += float(wanted @ wanted)
        for name, run in runs.items():
            actual = run(batch)
            changes[name].append(actual.argmax() != wanted.argmax())
            noise[name] += float(np.square(actual - wanted).sum())

    best = np.array(min((changes[name] for name in rivals), key=sum))
    title = f"ResNet-18 on {options.test:,} crops, calibrated on {options.calibrate} others"
    heading(title, "Calibration", "Top answers changed", "Error of the logits", "p, against the rival's best")
    for name, changed in ((name, np.array(each)) for name, each in changes.items()):
        chance = sign_test(int((best & ~changed).sum()), int((changed & ~best).sum()))
        error = math.sqrt(noise[name] / signal)
        row(name, f"{changed.sum()} ({changed.mean():.1%})", f"{error:.2%}", "" if name in rivals else f"{chance:.0e}")


def compare_detectors(options: argparse.Namespace) -> None:
    cfg, weights, photo = options.yolo
    model = translate_darknet(cfg, weights)
    exact = Net(model)
    name, size = exact.inputs[0], exact.blobs[exact.inputs[0]].shape[-1]
    others = [path for path in options.photos if path.read_bytes() != photo.read_bytes()]
    data = [{name: x / 255} for x in crops(others, size, options.calibrate, options.seed)]
    nets = {label: in_int8(model, None, data, **settings) for label, settings in SETTINGS.items()}

    def tally(inputs: Iterator[np.ndarray]) -> Iterator[str]:
        tallies = [Boxes(THRESHOLD) for _ in nets]
        for number, x in enumerate(inputs):
            exact.forward(**{name: x})
            for net, boxes in zip(nets.values(), tallies, strict=True):
                net.forward(**{name: x})
                boxes.add(exact, net, number)
        return (f"{boxes.kept} of {boxes.kept + len(boxes.lost)}, {len(boxes.new)} new" for boxes in tallies)

    whole = io.resize_image(io.load_image(photo), (size, size)).transpose(2, 0, 1)[None]
    on_crops = tally(x / 255 for x in crops(options.photos, size, options.test, options.seed + 1))
    title = f"{cfg.stem}: boxes kept above {THRESHOLD}, calibrated on {options.calibrate} crops of other photos"
    heading(title, "Calibration", photo.name, f"{options.test:,} crops")
    for cells in zip(nets, tally(iter([whole])), on_crops, strict=True):
        row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path, metavar="PHOTO")
    parser.add_argument(
        "--yolo", nargs=3, type=Path, metavar=("CFG", "WEIGHTS", "PHOTO"), help="one with a square input"
    )
    parser.add_argument("--calibrate", type=positive, default=56, help="crops to calibrate on (default: %(default)s)")
    parser.add_argument("--test", type=positive, default=2000, help="crops to test on (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the crops (default: %(default)s)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where converted models stay (default: %(default)s)")
    options = parser.parse_args()
    (compare_detectors if options.yolo else compare_classifiers)(options)


if __name__ == "__main__":
    main()
