"""Translate an ONNX model, or a Darknet or RoboDNN net, into a prototxt and a caffemodel.

examples:
  caffelite import resnet18.onnx resnet18.prototxt resnet18.caffemodel
  caffelite import -shape 1,3,512,512 -plain unet.onnx unet.prototxt unet.caffemodel
  caffelite import yolov4-tiny.cfg yolov4-tiny.weights yolov4-tiny.prototxt yolov4-tiny.caffemodel
"""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from caffelite.cli.flags import Parser, add_shape_flag, comma_list, given_shapes
from caffelite.deploy import deploy
from caffelite.engine import Shape
from caffelite.errors import DefinitionError
from caffelite.formats import import_onnx
from caffelite.formats.darknet import DIALECTS, translate_darknet
from caffelite.formats.plain import to_plain
from caffelite.formats.writing import check_distinct, write_net
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.text import printable


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx|CFG", type=Path)
    parser.add_argument("weights", metavar="WEIGHTS", type=Path, nargs="?", help="only after a CFG")
    parser.add_argument("prototxt", metavar="OUT.prototxt", type=Path)
    parser.add_argument("caffemodel", metavar="OUT.caffemodel", type=Path)
    parser.switch("plain", "write only what BVLC Caffe 1.0 reads")
    parser.flag("outputs", "A,B", "the blobs to end at", type=comma_list, default=[])
    add_shape_flag(parser, "ONNX: the shape of an input that has dynamic axes")
    parser.switch("check", "compare with ONNX Runtime, or a plain Darknet net with its original", default=True)
    parser.flag("dialect", "NAME", "of a CFG: darknet, opencv or robodnn", choices=DIALECTS, default="darknet")


def run(flags: Namespace) -> None:
    if flags.model.suffix == (".onnx" if flags.weights else ".cfg"):
        forms = "MODEL.onnx OUT.prototxt OUT.caffemodel, or CFG WEIGHTS OUT.prototxt OUT.caffemodel"
        raise DefinitionError(f"give {forms}")
    net, findings = _darknet(flags) if flags.weights else _onnx(flags)
    lines = [f"Wrote {len(net.layer)} layers to {flags.prototxt} and {flags.caffemodel}", *findings]
    print(*map(printable, lines), sep="\n")


def _darknet(flags: Namespace) -> tuple[NetParameter, list[str]]:
    if flags.shape:
        raise DefinitionError("-shape is for ONNX models: a cfg gives its own width and height")
    check_distinct([flags.model, flags.weights], [flags.prototxt, flags.caffemodel])
    net = translate_darknet(flags.model, flags.weights, flags.dialect, squeeze=False)
    if flags.outputs:
        net = deploy(net, outputs=flags.outputs, check=False).net
    if flags.plain:
        net = to_plain(net, check=flags.check)
    write_net(net, flags.prototxt, flags.caffemodel)
    return net, []


def _onnx(flags: Namespace) -> tuple[NetParameter, list[str]]:
    paths = flags.model, flags.prototxt, flags.caffemodel
    shapes = given_shapes(flags)
    result = import_onnx(*paths, shapes=shapes, outputs=flags.outputs, plain=flags.plain, check=flags.check)
    lines = [f"Inputs: {_listed(result.inputs)}", f"Outputs: {_listed(result.outputs)}"]
    if result.difference is not None:
        lines.append(f"ONNX Runtime agrees within {result.difference:.1e}")
        if not result.any_batch:
            lines.append("The net serves this batch size alone")
    return result.net, lines


def _listed(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
