"""Make a deploy net and its weights from a training net, or from another deploy net.

Data, loss, accuracy and Dropout layers go. An Input comes, which records the preprocessing for `predict`, and a
Softmax, a Sigmoid or a DetectionOutput. The result is not written unless it agrees with the original.

examples:
  caffelite deploy -model train_val.prototxt -weights net_iter_9000.caffemodel net.prototxt net.caffemodel
  caffelite deploy -model deploy.prototxt -weights net.caffemodel -fold -plain -input_size 320,320 chip.prototxt
"""

import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from caffelite.cli.flags import (
    Parser,
    add_shape_flag,
    add_state_flags,
    add_strict_flag,
    comma_list,
    given_shapes,
    positive,
)
from caffelite.data.label_map import labels_path
from caffelite.deploy import deploy
from caffelite.errors import FileError
from caffelite.formats.writing import check_distinct
from caffelite.text import printable


def configure(parser: Parser) -> None:
    parser.add_argument("prototxt", metavar="OUT.prototxt", type=Path, help="the deploy net to write")
    purpose = "its weights; by default, beside it under the same name"
    parser.add_argument("caffemodel", metavar="OUT.caffemodel", type=Path, nargs="?", help=purpose)
    parser.flag("model", "FILE", "the prototxt of a training net or a deploy net", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel; without it, only a prototxt is written", type=Path)
    parser.flag("input_size", "H,W", "the first input's height and width", type=_size)
    add_shape_flag(parser, "an input's whole shape, or that of a blob inside the net to start at")
    purpose = "the size of training's images before their crop, if neither they nor a mean image are at hand"
    parser.flag("images_dim", "H,W", purpose, type=_size)
    parser.flag("outputs", "A,B", "the blobs to end at", type=comma_list, default=[])
    parser.switch("fold", "fold BatchNorm, Scale and Bias into the weights before them")
    parser.switch("plain", "write only what BVLC Caffe 1.0 reads")
    parser.switch("check", "compare the result with the original", default=True)
    add_strict_flag(parser)
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    caffemodel = flags.caffemodel or flags.prototxt.parent / f"{flags.prototxt.stem}.caffemodel"
    check_distinct([path for path in (flags.model, flags.weights) if path], [flags.prototxt, caffemodel])
    options = "input_size", "images_dim", "outputs", "fold", "plain", "check", "strict", "level"
    settings = {name: getattr(flags, name) for name in options}
    result = deploy(flags.model, flags.weights, shapes=given_shapes(flags), stages=flags.stage, **settings)
    if not flags.weights and not result.has_weights:
        if flags.caffemodel:
            raise FileError(f"{caffemodel} cannot be written without -weights")
        caffemodel = None
    result.save(flags.prototxt, caffemodel)

    labels = labels_path(flags.prototxt) if result.labels else None
    written = filter(None, [flags.prototxt, caffemodel, *result.mean_paths(flags.prototxt).values(), labels])
    lines = [f"Wrote {', '.join(map(str, written))}", f"Inputs: {_listed(result.inputs)}"]
    lines += [f"Outputs: {_listed(result.outputs)}", *result.notes]
    if result.error is not None:
        lines.append(f"It agrees with the original within {result.error:.1e}")
    print(*map(printable, lines), sep="\n")


def _size(text: str) -> tuple[int, int]:
    if len(sizes := re.split("[,xX]", text)) > 2:
        raise ArgumentTypeError(f"must be a height and a width, not '{text}'")
    return positive(sizes[0]), positive(sizes[-1])


def _listed(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
