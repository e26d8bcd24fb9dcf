"""Calibrate a trained net for int8 and int16, and show what that costs.

The scales go into a text file beside the weights, which stay as they are. The data is the net's own in TEST, a
-database read through its Data layer, or IMAGES (files, folders or a .npy) prepared as by `caffelite predict`.

examples:
  caffelite quantize -model train_test.prototxt -weights net.caffemodel -database train_lmdb -iterations 100
  caffelite quantize photos -model deploy.prototxt -weights net.caffemodel -mean_value 104,117,123 -in_float conv1
"""

from argparse import Namespace
from collections.abc import Callable, Iterable
from itertools import repeat
from pathlib import Path

from caffelite.cli.flags import Parser, add_state_flags, comma_list, positive
from caffelite.cli.preprocessing import add_image_flags, choose_preprocessing
from caffelite.errors import DefinitionError
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.calibration import Batch, calibrate
from caffelite.net.precision import INTEGERS
from caffelite.net.scales_file import beside, write_scales
from caffelite.proto import read_net
from caffelite.text import printable
from caffelite.tools.inference import prepare
from caffelite.tools.inputs import list_inputs
from caffelite.tools.quantize import Cost, measure_cost, reading_from


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", nargs="*", type=Path, help="for a net that has an input")
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel", type=Path, required=True)
    parser.flag("database", "DB", "calibrate on this in place of the Data layer's source", type=Path)
    parser.flag("batches", "N", "how many of the data layer's batches to calibrate on", type=positive, default=10)
    parser.flag("iterations", "N", "how many of the net's own batches to report on", type=positive, default=50)
    parser.flag("scales", "FILE", "where the scales go; by default, beside the weights", type=Path)
    parser.flag("precision", "int8|int16", "which to report on", type=str.lower, choices=INTEGERS, default="int8")
    parser.switch("powers_of_two", "make every step a power of two, which gives fixed point in Q format")
    parser.flag("in_float", "A,B", "layers that stay in float", type=comma_list, default=[])
    add_image_flags(parser)
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    definition, path = read_net(flags.model), flags.scales or beside(flags.weights)
    if path.resolve() in (flags.model.resolve(), flags.weights.resolve()):
        raise DefinitionError(f"-scales {path} would overwrite the model")
    if flags.images and flags.database:
        raise DefinitionError("give images or -database, but not both")
    source = reading_from(definition, flags.database) if flags.database else definition
    exact = Net(definition, TEST, flags.level, flags.stage, flags.weights, strict=True)
    if exact.inputs and not flags.images:
        raise DefinitionError("the net has no data of its own: name a folder of typical images")
    batches = _batches(flags, exact)
    options = {name: getattr(flags, name) for name in ("powers_of_two", "in_float", "level")}
    scales = calibrate(source, flags.weights, batches(flags.batches), stages=flags.stage, **options)
    quantized = Net(definition, TEST, flags.level, flags.stage, flags.weights, precision=flags.precision, scales=scales)
    _print(measure_cost(exact, quantized, batches(flags.iterations)), flags.precision)
    write_scales(path, scales)
    print(printable(f"Wrote {path}"))


def _batches(flags: Namespace, net: Net) -> Callable[[int], Iterable[Batch]]:
    """A function that gives so many of the net's own batches, or else each image in a batch of its own."""
    if not flags.images:
        return lambda count: repeat({}, count)
    images, preprocessing = list_inputs(flags.images, flags.ext), choose_preprocessing(flags, net)
    return lambda _: ({net.inputs[0]: prepared.inputs} for prepared in prepare(images, preprocessing))


def _print(cost: Cost, precision: str) -> None:
    print(f"  Error  Layers (root mean square of {precision} - f32, over that of f32)")
    for layers, _, error in cost.blobs:
        print(f"{error:7.2%}  {printable(', '.join(layers))}")
    for name, (exact, rounded) in cost.scores.items():
        print(f"{printable(name)} = {exact:.6g} in f32, {rounded:.6g} in {precision} ({rounded - exact:+.3g})")
