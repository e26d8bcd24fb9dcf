"""Translate a Darknet or RoboDNN net into a prototxt and a caffemodel.

example:
  caffelite import yolov4-tiny.cfg yolov4-tiny.weights yolov4-tiny.prototxt yolov4-tiny.caffemodel
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.flags import Parser
from caffelite.errors import FileError
from caffelite.formats.darknet import DIALECTS, translate_darknet
from caffelite.proto import write_binary, write_text


def configure(parser: Parser) -> None:
    parser.add_argument("cfg", metavar="CFG", type=Path)
    parser.add_argument("weights", metavar="WEIGHTS", type=Path)
    parser.add_argument("prototxt", metavar="OUT.prototxt", type=Path)
    parser.add_argument("caffemodel", metavar="OUT.caffemodel", type=Path)
    parser.flag("dialect", "NAME", "darknet, opencv or robodnn", choices=DIALECTS, default="darknet")


def run(flags: Namespace) -> None:
    if len({path.resolve() for path in (flags.cfg, flags.weights, flags.prototxt, flags.caffemodel)}) < 4:
        raise FileError("the four paths must name four different files")
    net = translate_darknet(flags.cfg, flags.weights, flags.dialect, squeeze=False)
    write_binary(flags.caffemodel, net)
    for layer in net.layer:
        layer.ClearField("blobs")
    write_text(flags.prototxt, net)
    print(f"Wrote {len(net.layer)} layers to {flags.prototxt} and {flags.caffemodel}")
