"""Draw a net as a picture. It needs caffelite[plot] and Graphviz.

example:
  caffelite draw train_test.prototxt net.svg -phase TRAIN -rankdir TB
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.flags import Parser
from caffelite.draw import draw_net_to_file
from caffelite.proto.caffe_pb2 import Phase


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="PROTOTXT", type=Path, help="the net")
    parser.add_argument("image", metavar="IMAGE", help="the picture: .png, .svg, .pdf...")
    directions, phases = ("LR", "TB", "BT", "RL"), (*Phase.keys(), "ALL")
    parser.flag(
        "rankdir", "|".join(directions), "which way data flows", type=str.upper, choices=directions, default="LR"
    )
    parser.flag("phase", "|".join(phases), "whose layers to draw", type=str.upper, choices=phases, default="ALL")
    parser.switch("display_lrm", "show the learning rate multipliers")


def run(flags: Namespace) -> None:
    phase = None if flags.phase == "ALL" else Phase.Value(flags.phase)
    draw_net_to_file(flags.model, flags.image, flags.rankdir, phase, flags.display_lrm)
    print(f"Wrote {flags.image}")
