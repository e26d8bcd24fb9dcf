"""Plot loss, accuracy and learning rate from training logs. It needs caffelite[plot].

To save a log: caffelite train -solver solver.prototxt 2> train.log

examples:
  caffelite plot train.log curves.png
  caffelite plot sgd.log adam.log both.svg -log_scale
"""

from argparse import Namespace

from caffelite.cli.flags import Parser
from caffelite.tools.plot import learning_curves, save_figure


def configure(parser: Parser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+", help="logs of caffelite or of Caffe")
    parser.add_argument("image", metavar="IMAGE", help="the picture: .png, .svg, .pdf...")
    parser.switch("seconds", "plot against time instead of iterations")
    parser.switch("log_scale", "put losses and rates on a logarithmic axis")


def run(flags: Namespace) -> None:
    save_figure(learning_curves(flags.logs, seconds=flags.seconds, log_scale=flags.log_scale), flags.image)
    print(f"Wrote {flags.image}")
