"""Write a net and its weights as an ONNX model.

Batch, height and width are dynamic as far as the net allows. If ONNX Runtime is installed, the model is run against
caffelite first, and is not written unless they agree. With -precision int8 it is in QDQ form, with the scales
from `caffelite quantize`.

example:
  caffelite export -model deploy.prototxt -weights net.caffemodel net.onnx
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from caffelite.cli.flags import (
    Parser,
    add_precision_flags,
    add_state_flags,
    add_strict_flag,
    needing_weights,
    precision_options,
    warn_if_untrained,
)
from caffelite.errors import FileError
from caffelite.formats import export_onnx
from caffelite.formats.onnx.export import PRECISIONS
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.text import printable


def configure(parser: Parser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the ONNX file to write")
    parser.flag("model", "FILE", "the net's deploy prototxt", type=Path, required=True)
    parser.flag("weights", "FILE", "its caffemodel", type=Path)
    add_strict_flag(parser)
    add_state_flags(parser)
    add_precision_flags(parser, PRECISIONS)
    parser.switch("dynamic", "let batch, height and width vary; -nodynamic fixes them", default=True)
    parser.switch("check", "compare with ONNX Runtime, if it is installed", default=True)


def run(flags: Namespace) -> None:
    precision = precision_options(flags, *filter(None, [flags.weights]))
    if flags.out.resolve() in [Path(p).resolve() for p in (flags.model, flags.weights, precision["scales"]) if p]:
        raise FileError(f"{flags.out} is an input of this command: give another name to write to")
    net = Net(flags.model, TEST, flags.level, flags.stage, **precision)
    with needing_weights(flags):
        if flags.weights:
            net.copy_from(flags.weights)
        warn_if_untrained(net, flags)
    export = export_onnx(net, flags.out, dynamic=flags.dynamic, check=flags.check)
    lines = [f"Wrote {flags.out}", f"Inputs: {_listed(export.inputs)}", f"Outputs: {_listed(export.outputs)}"]
    lines += [f"The {axis} is fixed, because with another: {cause}" for axis, cause in export.static.items()]
    lines += [f"ONNX Runtime agrees within {error:.1e} on {_listed(shapes)}" for shapes, error in export.checks]
    if flags.check and not export.checks:
        lines.append("Not checked. For that: pip install onnxruntime")
    print(*map(printable, lines), sep="\n")


def _listed(shapes: Mapping[str, Sequence[int | str]]) -> str:
    return ", ".join(f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items())
