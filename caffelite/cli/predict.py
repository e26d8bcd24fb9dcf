"""Run a trained net on images: print the best classes, draw boxes or masks, or save the outputs.

IN is an image, a folder of images or a .npy of shape (images, height, width, channels). If the last of several
paths ends in .npy, it is OUT: the first output is saved there, and each other one beside it, under its name. Pixels
go from RGB in 0..1 through -channel_swap, -raw_scale, the mean and -input_scale.

examples:
  caffelite predict cat.jpg -model deploy.prototxt -weights net.caffemodel -mean_value 104,117,123 -labels synset.txt
  caffelite predict photos scores.npy -model deploy.prototxt -weights net.caffemodel -images_dim 256,256
  caffelite predict street.jpg -model ssd.prototxt -weights ssd.caffemodel -mean_value 104,117,123 -boxes found
  caffelite predict street.jpg -model fcn.prototxt -weights fcn.caffemodel -mean_value 104,117,123 -masks found
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from caffelite import device, io
from caffelite.classifier import Classifier
from caffelite.cli.flags import Parser, add_precision_flags, comma_list, positive, precision_options
from caffelite.data.label_map import read_names
from caffelite.engine import Array
from caffelite.errors import DefinitionError
from caffelite.files import explaining_write
from caffelite.net.batches import joined
from caffelite.text import printable
from caffelite.tools.detect import detect, draw_boxes, is_detector, other_outputs
from caffelite.tools.predict import is_array, read_images, read_mean, save_outputs, top_classes
from caffelite.tools.segment import class_shares, draw_mask, is_segmenter, save_mask, segment

Inputs = Iterator[tuple[str, io.Image]]

_MASKS = Path("masks")


def configure(parser: Parser) -> None:
    parser.add_argument("paths", metavar="IN", nargs="+", type=Path, help="the images, and optionally OUT")
    parser.flag("model", "FILE", "the net's deploy prototxt", type=Path)
    parser.flag("weights", "FILE", "its caffemodel", type=Path)
    parser.flag("model_def", "FILE", "classify.py's name for -model", type=Path, dest="model")
    parser.flag("pretrained_model", "FILE", "classify.py's name for -weights", type=Path, dest="weights")
    parser.flag("labels", "FILE", "class names, one a line, or SSD's label map")
    parser.flag("top", "N", "how many classes to print", type=positive, default=5)
    parser.flag("threshold", "X", "the score that a box or a map's pixel must exceed", type=float, default=0.5)
    parser.flag("boxes", "FOLDER", "where the images with a detector's boxes go", type=Path, default=Path("detections"))
    parser.flag("masks", "FOLDER", f"where a segmenter's masks and pictures go (default: {_MASKS})", type=Path)
    parser.flag("images_dim", "H,W", "resize to this and average ten crops; by default, fit the input", type=integers)
    parser.switch("center_only", "with -images_dim, take the center crop only")
    add_image_flags(parser)
    add_precision_flags(parser)
    parser.switch("gpu", "ask for a GPU")


def add_image_flags(parser: Parser) -> None:
    parser.flag("channel_swap", "A,B,C", "the order of channels: 2,1,0 (BGR) by default, '' for RGB", type=integers)
    parser.flag("raw_scale", "X", "the factor before the mean is subtracted", type=float, default=255.0)
    parser.flag("mean_file", "FILE", "the mean, as .npy or binaryproto")
    parser.flag("mean_value", "A,B,C", "the mean of each channel, in the net's order, or one for all", type=numbers)
    parser.flag("input_scale", "X", "the factor after the mean is subtracted", type=float)
    parser.flag("ext", "EXT", "take only such files from a folder")


def integers(text: str) -> list[int]:
    return [int(item) for item in comma_list(text)]


def numbers(text: str) -> list[float]:
    return [float(item) for item in comma_list(text)]


def run(flags: Namespace) -> None:
    out = flags.paths.pop() if len(flags.paths) > 1 and is_array(flags.paths[-1]) else None
    labels = read_names(flags.labels) if flags.labels else None
    net = _classifier(flags)
    inputs = read_images(flags.paths, net.blobs[net.inputs[0]].shape[1] != 1, flags.ext)
    if is_detector(net):
        _detect(net, inputs, labels, out, flags)
    elif flags.masks or (is_segmenter(net) and (labels or not out)):  # a map that is only saved may be of anything
        _segment(net, inputs, labels, out, flags)
    else:
        _classify(net, inputs, labels, out, flags)


def _detect(net: Classifier, inputs: Inputs, labels: list[str] | None, out: Path | None, flags: Namespace) -> None:
    if flags.images_dim:
        raise DefinitionError("-images_dim crops, but a detector takes the whole image: set its size in the prototxt")
    rows: list[tuple[float, ...]] = []
    others: list[dict[str, Array]] = []
    stems: Counter[str] = Counter()
    for number, (name, image) in enumerate(inputs):
        detections = detect(net, image, flags.threshold)
        rows += [(number, found.label, found.score, *found.box) for found in detections]
        others.append({output: net.blobs[output].peek() for output in other_outputs(net) if out})
        picture = _picture_path(flags.boxes, name, "boxes", stems)
        draw_boxes(picture, image, detections, labels)
        print(printable(f"{name}: {len(detections)} found, drawn in {picture}"))
        for found in detections:
            box = " ".join(f"{edge:4.0f}" for edge in found.box)
            print(f"  {found.score:7.4f}  {box}  {found.label:3}  {found.name(labels)}".rstrip())
    if out:
        _save(out, {"": np.array(rows, np.float32).reshape(-1, 7)} | (joined(others) if others else {}))


def _segment(net: Classifier, inputs: Inputs, labels: list[str] | None, out: Path | None, flags: Namespace) -> None:
    if flags.images_dim:
        raise DefinitionError("-images_dim crops, but a segmenter takes the whole image: set its size in the prototxt")
    outputs: list[dict[str, Array]] = []
    stems: Counter[str] = Counter()
    for name, image in inputs:
        mask = segment(net, image, flags.threshold)
        shares = class_shares(mask, labels)
        outputs.append({output: net.blobs[output].peek() for output in net.outputs if out})
        numbers, picture = (_picture_path(flags.masks or _MASKS, name, kind, stems) for kind in ("mask", "overlay"))
        save_mask(numbers, mask)
        draw_mask(picture, image, mask)
        print(printable(f"{name}: classes in {numbers}, drawn in {picture}"))
        for number, label, share in shares[: flags.top]:
            print(f"  {share:6.1%}  {number:3}  {printable(label)}".rstrip())
    if out:
        _save(out, joined(outputs))


def _picture_path(folder: Path, image_name: str, kind: str, taken: Counter[str]) -> Path:
    """`folder/STEM.kind.png`, with a number if an earlier image had the same stem. It makes the folder."""
    stem = f"{Path(image_name).stem}.{kind}"
    taken[stem.casefold()] += 1
    copy = taken[stem.casefold()]
    with explaining_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{stem}{copy if copy > 1 else ''}.png"


def _save(out: Path, outputs: dict[str, Array]) -> None:
    for name, file in save_outputs(out, outputs).items():
        content = f": output '{name}'" if name and len(outputs) > 1 else ""
        print(printable(f"Wrote {file}, of shape {outputs[name].shape}{content}"))


def _classify(net: Classifier, inputs: Inputs, labels: list[str] | None, out: Path | None, flags: Namespace) -> None:
    names = []

    def images() -> Iterator[io.Image]:
        for name, image in inputs:
            names.append(name)
            yield image

    oversample = bool(flags.images_dim) and not flags.center_only
    outputs = net.predict_outputs(images(), net.outputs if out else net.outputs[:1], oversample)
    if out:
        _save(out, outputs)
    if labels is not None or not out:
        for name, scores in zip(names, outputs[net.outputs[0]], strict=True):
            best = top_classes(scores, flags.top, labels)
            print(printable(name))
            for number, label, score in best:
                print(f"  {score:7.4f}  {number:>{len(str(scores.size - 1))}}  {printable(label)}".rstrip())


def _classifier(flags: Namespace) -> Classifier:
    if not flags.model or not flags.weights:
        raise DefinitionError("give the net with -model and its weights with -weights")
    if flags.gpu:
        device.set_mode_gpu()
    return image_model(flags, image_dims=flags.images_dim, **precision_options(flags, flags.weights))


def image_model(flags: Namespace, **options: Any) -> Classifier:
    """The net, with the preprocessing that `add_image_flags` describes."""
    if flags.mean_file and flags.mean_value:
        raise DefinitionError("give -mean_file or -mean_value, but not both")
    mean = read_mean(flags.mean_file) if flags.mean_file else None
    options |= {"input_scale": flags.input_scale, "raw_scale": flags.raw_scale}
    net = Classifier(flags.model, flags.weights, mean=mean, channel_swap=flags.channel_swap or None, **options)
    channels = net.blobs[net.inputs[0]].shape[1]
    if values := flags.mean_value:
        net.transformer.set_mean(net.inputs[0], values * channels if len(values) == 1 else values)
    if flags.channel_swap is None and channels == 3:
        net.transformer.set_channel_swap(net.inputs[0], (2, 1, 0))
    return net
