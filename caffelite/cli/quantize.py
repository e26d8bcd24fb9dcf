"""Calibrate a trained net for int8 and int16, and show what that costs.

The scales go into a text file beside the weights, which stay as they are. The data is the net's own in TEST, a
-database read through its Data layer, or IMAGES (files, folders or a .npy) prepared as by `caffelite predict`.

examples:
  caffelite quantize -model train_test.prototxt -weights net.caffemodel -database train_lmdb -iterations 100
  caffelite quantize photos -model deploy.prototxt -weights net.caffemodel -mean_value 104,117,123 -in_float conv1
  caffelite quantize photos -model yolo.prototxt -weights yolo.caffemodel -equalize even.caffemodel -find_float 3
"""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from caffelite.cli.flags import Parser, add_state_flags, comma_list, positive
from caffelite.cli.preprocessing import add_image_flags, choose_preprocessing
from caffelite.errors import DefinitionError
from caffelite.files import together, write_bytes
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.calibration import DEFAULT_METHOD, DEFAULT_PERCENTILE, METHODS, Batch, calibrate
from caffelite.net.precision import INTEGERS, Scales
from caffelite.net.scales_file import beside, write_scales
from caffelite.proto import read_net
from caffelite.text import printable
from caffelite.tools.answers import Boxes
from caffelite.tools.equalization import equalize
from caffelite.tools.inference import prepare
from caffelite.tools.inputs import InputImage, list_inputs
from caffelite.tools.quantize import Cost, measure_cost, reading_from
from caffelite.tools.sensitivity import Sensitivity, rank_layers

_MOST_LISTED = 10  # boxes that are lost, and as many that are new
_RUNNERS_UP = 3  # layers shown beyond those that stay in float


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", nargs="*", type=Path, help="for a net that has an input")
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel", type=Path, required=True)
    parser.flag("database", "DB", "calibrate on this in place of the Data layer's source", type=Path)
    parser.flag("batches", "N", "how many of the data layer's batches to calibrate on", type=positive, default=10)
    parser.flag("iterations", "N", "how many of the net's own batches to report on", type=positive, default=50)
    parser.flag("scales", "FILE", "where the scales go; by default, beside the weights", type=Path)
    parser.flag("precision", "int8|int16", "which to report on", type=str.lower, choices=INTEGERS, default="int8")
    parser.flag("report_on", "IMAGES", "report on these, and not on the images to calibrate on", type=Path)
    parser.flag("threshold", "X", "the score above which a detector's box counts", type=_score, default=0.5)
    parser.flag("method", "NAME", f"for ranges: {', '.join(METHODS)} (default: {DEFAULT_METHOD})", choices=METHODS)
    parser.flag("percentile", "P", f"calibrate by this percentile (default: {DEFAULT_PERCENTILE})", type=float)
    parser.flag("equalize", "OUT", "write equivalent weights that suit int8 better, and calibrate those", type=Path)
    parser.switch("asymmetric", "give a zero point to blobs that are mostly positive", default=True)
    parser.switch("error_diffusion", "carry each weight's rounding error over to the next tap", default=True)
    parser.switch("round_products", "also round before sums and leaky ReLUs, for ONNX Runtime's integer kernels")
    parser.switch("powers_of_two", "make every step a power of two, which gives fixed point in Q format")
    parser.flag("in_float", "A,B", "layers that stay in float", type=comma_list, default=[])
    parser.flag(
        "find_float", "N", "find the N products whose rounding costs most, and keep them in float", type=positive
    )
    add_image_flags(parser)
    add_state_flags(parser)


def _score(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ArgumentTypeError(f"must be at least 0 and below 1, not '{text}'")
    return float(text)


def run(flags: Namespace) -> None:
    path = flags.scales or beside(flags.equalize or flags.weights)
    _check(flags, path)
    definition = read_net(flags.model)
    source = reading_from(definition, flags.database) if flags.database else definition
    load = partial(Net, phase=TEST, level=flags.level, stages=flags.stage, strict=True)
    exact = load(definition, weights=flags.weights)
    if exact.inputs and not flags.images:
        raise DefinitionError("the net has no data of its own: name a folder of typical images")
    typical = list_inputs(flags.images, flags.ext)
    tested = list_inputs([flags.report_on], flags.ext) if flags.report_on else typical
    preprocessing = choose_preprocessing(flags, exact) if typical else None

    def batches(images: Sequence[InputImage], count: int) -> Iterable[Batch]:
        """Each image in a batch of its own, or else so many of the net's own batches."""
        if preprocessing is None:
            return repeat({}, count)
        return ({exact.inputs[0]: prepared.inputs} for prepared in prepare(images, preprocessing))

    data, weights = partial(batches, typical, flags.batches), flags.weights
    if flags.equalize:
        net = load(source, weights=weights)
        print(f"Equalized the channels of {len(equalize(net, data()))} blobs")
        weights = net.to_proto().SerializeToString()
        exact.copy_from(weights)
    scales = calibrate(source, weights, data(), **_calibration_options(flags))
    if flags.find_float:
        ranking = rank_layers(load(source, weights=weights), scales, data(), flags.precision)
        scales = _keep_in_float(scales, ranking, flags.find_float)
    quantized = load(definition, weights=weights, precision=flags.precision, scales=scales)
    cost = measure_cost(exact, quantized, batches(tested, flags.iterations), flags.threshold)
    _print(cost, flags.precision, [image.name for image in tested])
    with together():
        if flags.equalize:
            write_bytes(flags.equalize, weights)
        write_scales(path, scales)
    print(printable(f"Wrote {flags.equalize} and {path}" if flags.equalize else f"Wrote {path}"))


def _check(flags: Namespace, scales: Path) -> None:
    model = flags.model.resolve(), flags.weights.resolve()
    for flag, path in ("scales", scales), ("equalize", flags.equalize):
        if path and path.resolve() in model:
            raise DefinitionError(f"-{flag} {path} would overwrite the model")
    if flags.equalize and flags.equalize.resolve() == scales.resolve():
        raise DefinitionError(f"-equalize and -scales are both {scales}: name two files")
    if flags.images and flags.database:
        raise DefinitionError("give images or -database, but not both")
    if flags.report_on and not flags.images:
        raise DefinitionError(
            "-report_on is for a net that takes images: one with a data layer reports on its own data"
        )
    if flags.percentile is not None and flags.method not in (None, "percentile"):
        raise DefinitionError(f"-percentile does not go with -method {flags.method}")


def _calibration_options(flags: Namespace) -> dict[str, Any]:
    names = "powers_of_two", "asymmetric", "error_diffusion", "round_products", "in_float"
    options = {name: getattr(flags, name) for name in names}
    options |= {"level": flags.level, "stages": flags.stage, "method": flags.method or DEFAULT_METHOD}
    if flags.percentile is not None:
        options |= {"method": "percentile", "percentile": flags.percentile}
    return options


def _keep_in_float(scales: Scales, ranking: Sequence[Sensitivity], count: int) -> Scales:
    print("  Error  Layers (of the net's result, when only these are rounded)")
    for place, (_, layers, error) in enumerate(ranking[: count + _RUNNERS_UP]):
        print(f"{error:7.2%}  {printable(', '.join(layers))}{': kept in float' if place < count else ''}")
    print()
    found = [layer for trial in ranking[:count] for layer in trial.layers]
    return replace(scales, in_float=tuple(dict.fromkeys([*scales.in_float, *found])))


def _print(cost: Cost, precision: str, image_names: Sequence[str]) -> None:
    print(f"  Error  Layers (root mean square of {precision} - f32, over that of f32)")
    for layers, _, error in cost.blobs:
        print(f"{error:7.2%}  {printable(', '.join(layers))}")
    for name, (exact, rounded) in cost.scores.items():
        print(f"{printable(name)} = {exact:.6g} in f32, {rounded:.6g} in {precision} ({rounded - exact:+.3g})")
    for answers in cost.top_answers:
        share = f"{answers.changed:,} of {answers.total:,} ({answers.changed / (answers.total or 1):.2%})"
        print(f"Top answers of {printable(answers.blob)} that change in {precision}: {share}")
    if cost.boxes:
        _print_boxes(cost.boxes, precision, image_names)


def _print_boxes(boxes: Boxes, precision: str, image_names: Sequence[str]) -> None:
    kept = f"{boxes.kept:,} of {boxes.kept + len(boxes.lost):,} kept"
    print(f"Boxes above {boxes.threshold:g} in {precision}: {kept}, {len(boxes.lost):,} lost, {len(boxes.new):,} new")
    for fate, changes in ("lost", boxes.lost), ("new", boxes.new):
        for batch, found in sorted(changes, key=lambda change: -change[1].score)[:_MOST_LISTED]:
            edges = " ".join(f"{edge:.2f}" for edge in found.box)
            where = printable(image_names[batch]) if image_names else f"batch {batch}"
            print(f"  {fate:4}  {found.score:.2f}  class {found.label:<3} at {edges}  {where}")
