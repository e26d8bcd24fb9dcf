"""Run a net on its own data, and store some of its blobs in databases.

example:
  caffelite extract_features lenet.caffemodel lenet_train_test.prototxt ip1,ip2 ip1_lmdb,ip2_lmdb 10 lmdb
"""

from argparse import Namespace
from pathlib import Path

from caffelite import device
from caffelite.cli.converting import BACKEND, report
from caffelite.cli.flags import Parser, add_precision_flags, comma_list, positive, precision_options
from caffelite.datasets import extract_features
from caffelite.errors import DefinitionError
from caffelite.layers import TEST
from caffelite.net import Net


def configure(parser: Parser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", type=Path, help="the trained weights")
    parser.add_argument("model", metavar="PROTOTXT", type=Path, help="the net, with a data layer for TEST")
    parser.add_argument("blobs", metavar="BLOB,...", type=comma_list, help="the blobs to store")
    parser.add_argument("databases", metavar="DB,...", type=comma_list, help="a new database for each")
    parser.add_argument("batches", metavar="BATCHES", type=positive, help="how many passes to run")
    parser.add_argument("backend", nargs="?", default="lmdb", help="default: %(default)s", **BACKEND)
    parser.add_argument("mode", nargs="?", type=str.upper, choices=["CPU", "GPU"], help="as for `caffe test -gpu`")
    parser.add_argument("device", metavar="ID", nargs="?", type=int, default=0, help="the GPU's number")
    add_precision_flags(parser)


def run(flags: Namespace) -> None:
    if not 0 < len(flags.blobs) == len(set(flags.blobs)) == len(flags.databases):
        raise DefinitionError(f"Name each blob once, with a database for each, not {flags.blobs} and {flags.databases}")
    if flags.mode == "GPU":
        device.set_device(flags.device)
        device.set_mode_gpu()
    net = Net(flags.model, TEST, weights=flags.weights, **precision_options(flags, flags.weights))
    report(extract_features(net, dict(zip(flags.blobs, flags.databases, strict=True)), flags.batches, flags.backend))
