"""Run a trained net on images: print the best classes, draw boxes or masks, or save the outputs.

IN is an image, a folder of images or of class folders, or a .npy of shape (images, height, width, channels). If the
last of several paths ends in .npy or .csv, it is OUT, where the results go.

Images are prepared as in training, if the net is a training net or was made by `caffelite deploy`, and as in Darknet
for a YOLO. For any other net, the flags say how; without them it gets BGR from 0 to 255.

examples:
  caffelite predict cat.jpg -model train_val.prototxt -weights net.caffemodel
  caffelite predict photos results.csv -model deploy.prototxt -weights net.caffemodel -mean_value 104,117,123
  caffelite predict photos features.npy -model deploy.prototxt -weights net.caffemodel -blobs pool5,fc7
  caffelite predict street.jpg -model yolo.prototxt -weights yolo.caffemodel -labels coco.names -boxes found
"""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffelite import device
from caffelite.cli.flags import Parser, add_precision_flags, add_state_flags, comma_list, positive, precision_options
from caffelite.cli.preprocessing import add_image_flags, choose_preprocessing, integers
from caffelite.data.label_map import known_labels, read_names
from caffelite.engine import Array
from caffelite.errors import DataError, DefinitionError, blaming, did_you_mean, warn
from caffelite.files import explaining_write
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.batches import joined
from caffelite.net.filtering import is_included
from caffelite.proto import NetDefinition, read_net
from caffelite.proto.caffe_pb2 import NetState, Phase
from caffelite.text import printable
from caffelite.tools.detect import Detection, draw_boxes, found_boxes, is_detector, other_outputs
from caffelite.tools.inference import prepare, run_all, run_one
from caffelite.tools.inputs import InputImage, folder_classes, list_inputs
from caffelite.tools.predict import is_array, save_outputs, save_table, top_classes
from caffelite.tools.preprocessing import Prepared, Preprocessing
from caffelite.tools.segment import Classes, class_shares, draw_mask, found_mask, is_segmenter, save_mask
from caffelite.tools.work import in_parallel

_MASKS = Path("masks")


def configure(parser: Parser) -> None:
    parser.add_argument("paths", metavar="IN", nargs="+", type=Path, help="the images, and optionally OUT")
    parser.flag("model", "FILE", "the net's prototxt, for training or deployed", type=Path)
    parser.flag("weights", "FILE", "its caffemodel", type=Path)
    parser.flag("model_def", "FILE", "classify.py's name for -model", type=Path, dest="model")
    parser.flag("pretrained_model", "FILE", "classify.py's name for -weights", type=Path, dest="weights")
    parser.flag("labels", "FILE", "class names, one a line, or SSD's label map; by default, the training database's")
    parser.flag("blobs", "A,B", "the blobs to take in place of the net's outputs", type=comma_list, default=[])
    parser.flag("top", "N", "how many classes to give", type=positive, default=5)
    parser.flag("threshold", "X", "the score that a box or a map's pixel must exceed", type=float, default=0.5)
    parser.flag("boxes", "FOLDER", "where the images with a detector's boxes go", type=Path, default=Path("detections"))
    parser.flag("masks", "FOLDER", f"where a segmenter's masks and pictures go (default: {_MASKS})", type=Path)
    parser.flag("images_dim", "H,W", "resize to this and average ten crops", type=integers)
    parser.switch("center_only", "with -images_dim, take the center crop only")
    add_image_flags(parser)
    add_precision_flags(parser)
    add_state_flags(parser)
    parser.switch("gpu", "ask for a GPU")


@dataclass(frozen=True)
class _Job:
    net: Net
    preprocessing: Preprocessing
    images: Sequence[InputImage]
    labels: Sequence[str] | None
    array_file: Path | None
    table_file: Path | None

    def passes(self) -> Iterator[tuple[InputImage, Prepared]]:
        """Each image in turn, while its results are in the net's blobs."""
        for image, prepared in zip(self.images, prepare(self.images, self.preprocessing), strict=True):
            run_one(self.net, prepared)
            yield image, prepared

    def to_save(self, blobs: Iterable[str]) -> dict[str, Array]:
        """What these blobs hold now, if arrays are to be saved."""
        return {name: self.net.blobs[name].peek() for name in blobs if self.array_file}

    def save_arrays(self, arrays: Callable[[], dict[str, Array]]) -> None:
        if self.array_file:
            for name, file in save_outputs(self.array_file, outputs := arrays()).items():
                content = f": output '{name}'" if name and len(outputs) > 1 else ""
                print(printable(f"Wrote {file}, of shape {outputs[name].shape}{content}"))

    def save_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        if self.table_file:
            save_table(self.table_file, header, rows)
            print(printable(f"Wrote {self.table_file}"))


def run(flags: Namespace) -> None:
    if not flags.model or not flags.weights:
        raise DefinitionError("give the net with -model and its weights with -weights")
    has_out = len(flags.paths) > 1
    array_file = flags.paths.pop() if has_out and is_array(flags.paths[-1]) else None
    table_file = flags.paths.pop() if has_out and not array_file and flags.paths[-1].suffix.lower() == ".csv" else None
    images = list_inputs(flags.paths, flags.ext)
    definition = read_net(flags.model)
    labels = read_names(flags.labels) if flags.labels else known_labels(definition) or None
    net = _load(flags, definition)
    for name in flags.blobs:
        if name not in net.blobs:
            raise DefinitionError(printable(f"The net has no blob '{name}'.{did_you_mean(name, net.blobs)}"))
    job = _Job(net, choose_preprocessing(flags, net), images, labels, array_file, table_file)
    blobs = flags.blobs or net.outputs
    only_saves = not flags.labels and (array_file or (table_file and flags.blobs))  # such a map may be of anything
    if is_detector(net):
        _detect(job, flags)
    elif flags.masks or (is_segmenter(net, blobs[0]) and not only_saves):
        _segment(job, blobs, flags)
    else:
        _classify(job, blobs, flags)


def _load(flags: Namespace, definition: NetDefinition) -> Net:
    """The net as it is if it has an input, and else what `caffelite deploy` would make of it."""
    if flags.gpu:
        device.set_mode_gpu()
    options = precision_options(flags, flags.weights)
    state = NetState(phase=Phase.TEST, level=flags.level, stage=[*definition.param.state.stage, *flags.stage])
    if any(layer.type == "Input" and is_included(layer, state) for layer in definition.param.layer):
        return Net(definition, TEST, flags.level, flags.stage, flags.weights, **options)
    from caffelite.deploy import deploy

    with blaming("the net has no input, and `caffelite deploy` cannot give it one"):
        deployed = deploy(flags.model, flags.weights, check=False, strict=False, level=flags.level, stages=flags.stage)
    return Net(deployed.net, **options)


def _classify(job: _Job, blobs: Sequence[str], flags: Namespace) -> None:
    saves_values = job.array_file or (job.table_file and flags.blobs)
    outputs = run_all(job.net, job.images, job.preprocessing, blobs if saves_values else blobs[:1])
    job.save_arrays(lambda: outputs)
    if job.table_file and flags.blobs:
        _tabulate_values(job, outputs)
    if saves_values and not flags.labels:
        return
    scores = _by_image(job, outputs, blobs[0])
    labels = job.labels if flags.labels else _fitted(job.labels, scores[0].size)
    if flags.blobs and not flags.labels and labels != job.labels:  # a wider blob inside the net holds features
        labels = None
    folders = [image.folder for image in job.images if image.folder]
    truths = folder_classes(folders, labels, scores[0].size)
    labels = list(truths) if labels is None and len(truths) == scores[0].size else labels
    results = [(image, top_classes(row, flags.top, labels)) for image, row in zip(job.images, scores, strict=True)]
    if job.table_file and not flags.blobs:
        rows = (
            (image.name, image.folder, rank, number, label, np.float32(score))
            for image, best in results
            for rank, (number, label, score) in enumerate(best, 1)
        )
        job.save_table(["image", "folder", "rank", "class", "name", "score"], rows)
    else:
        digits = len(str(scores[0].size - 1))
        for image, best in results:
            lines = [
                f"  {score:7.4f}  {number:>{digits}}  {printable(label)}".rstrip() for number, label, score in best
            ]
            print(printable(image.name), *lines, sep="\n")
    if truths:
        _print_accuracy([(truths[image.folder], [n for n, *_ in best]) for image, best in results if image.folder])
    elif folders:
        warn(f"No accuracy is given, as the folders are not named as the net's {scores[0].size} classes. See -labels.")


def _fitted(labels: Sequence[str] | None, count: int) -> Sequence[str] | None:
    """A database's names for a blob of so many classes. A net may have more classes than its database, but no fewer."""
    return [*labels, *[""] * (count - len(labels))] if labels and len(labels) <= count else None


def _tabulate_values(job: _Job, outputs: dict[str, Array]) -> None:
    tables = [_by_image(job, outputs, name).reshape(len(job.images), -1) for name in outputs]
    header = [f"{name}[{n}]" for name, table in zip(outputs, tables, strict=True) for n in range(table.shape[1])]
    rows = ((image.name, *values) for image, values in zip(job.images, np.hstack(tables), strict=True))
    job.save_table(["image", *header], rows)


def _by_image(job: _Job, outputs: dict[str, Array], name: str) -> Array:
    if len(outputs[name]) != len(job.images):
        shape = tuple(job.net.blobs[name].shape)
        raise DataError(printable(f"Blob '{name}' has shape {shape}, which is no row for each image: save it as .npy"))
    return outputs[name]


def _print_accuracy(answers: Sequence[tuple[int, list[int]]]) -> None:
    """Each answer is the true class and the best ones."""
    for top in sorted({1, len(answers[0][1])}):
        right = sum(truth in best[:top] for truth, best in answers)
        print(f"Top-{top} accuracy: {right / len(answers):.2%} ({right} of {len(answers)})")


def _detect(job: _Job, flags: Namespace) -> None:
    _refuse_crops(flags, "detector")
    others: list[dict[str, Array]] = []
    stems: Counter[str] = Counter()

    def find() -> Iterator[tuple[InputImage, list[Detection], Path]]:
        for image, prepared in job.passes():
            detections = found_boxes(job.net, prepared.image_size, prepared.region, flags.threshold)
            others.append(job.to_save(flags.blobs or other_outputs(job.net)))
            yield image, detections, _picture_path(flags.boxes, image.name, "boxes", stems)

    def draw(work: tuple[InputImage, list[Detection], Path]) -> tuple[InputImage, list[Detection], Path]:
        image, detections, picture = work
        draw_boxes(picture, image.to_draw_on(), detections, job.labels)
        return work

    boxes: list[tuple[int, Detection]] = []
    for number, (image, detections, picture) in enumerate(in_parallel(draw, find(), per_task=1)):
        boxes += [(number, found) for found in detections]
        print(printable(f"{image.name}: {len(detections)} found, drawn in {picture}"))
        for found in detections:
            box = " ".join(f"{edge:4.0f}" for edge in found.box)
            print(f"  {found.score:7.4f}  {box}  {found.label:3}  {found.name(job.labels)}".rstrip())
    table = np.array([(n, found.label, found.score, *found.box) for n, found in boxes], np.float32).reshape(-1, 7)
    job.save_arrays(lambda: {"": table} | joined(others))
    rows = (
        (job.images[number].name, found.label, found.name(job.labels), *values[2:])
        for (number, found), values in zip(boxes, table, strict=True)
    )
    job.save_table(["image", "class", "name", "score", "left", "top", "right", "bottom"], rows)


def _segment(job: _Job, blobs: Sequence[str], flags: Namespace) -> None:
    _refuse_crops(flags, "segmenter")
    channels = math.prod(job.net.blobs[blobs[0]].shape[1:2])
    labels = job.labels if flags.labels else _fitted(job.labels, channels) or job.labels
    outputs: list[dict[str, Array]] = []
    stems: Counter[str] = Counter()

    def find() -> Iterator[tuple[InputImage, Classes, Path, Path]]:
        for image, prepared in job.passes():
            mask = found_mask(job.net, blobs[0], prepared.image_size, prepared.region, flags.threshold)
            outputs.append(job.to_save(blobs))
            numbers, picture = (_picture_path(flags.masks or _MASKS, image.name, k, stems) for k in ("mask", "overlay"))
            yield image, mask, numbers, picture

    def draw(work: tuple[InputImage, Classes, Path, Path]) -> tuple[str, list[tuple[int, str, float]], Path, Path]:
        image, mask, numbers, picture = work
        shares = class_shares(mask, labels)
        save_mask(numbers, mask)
        draw_mask(picture, image.to_draw_on(), mask)
        return image.name, shares, numbers, picture

    rows = []
    for name, shares, numbers, picture in in_parallel(draw, find(), per_task=1):
        rows += [(name, *share) for share in shares]
        print(printable(f"{name}: classes in {numbers}, drawn in {picture}"))
        for number, label, share in shares[: flags.top]:
            print(f"  {share:6.1%}  {number:3}  {printable(label)}".rstrip())
    job.save_arrays(lambda: joined(outputs))
    job.save_table(["image", "class", "name", "share"], rows)


def _refuse_crops(flags: Namespace, kind: str) -> None:
    if flags.images_dim:
        raise DefinitionError(f"-images_dim crops, but a {kind} takes the whole image: set its size in the prototxt")


def _picture_path(folder: Path, image_name: str, kind: str, taken: Counter[str]) -> Path:
    """`folder/STEM.kind.png`, with a number if an earlier image had the same stem. It makes the folder."""
    stem = f"{Path(image_name).stem}.{kind}"
    taken[stem.casefold()] += 1
    copy = taken[stem.casefold()]
    with explaining_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{stem}{copy if copy > 1 else ''}.png"
