"""Compute a database's mean image, and log each channel's mean.

example:
  caffelite compute_image_mean train_lmdb mean.binaryproto
"""

from argparse import Namespace

from caffelite.cli.converting import BACKEND
from caffelite.cli.flags import Parser
from caffelite.datasets import compute_image_mean


def configure(parser: Parser) -> None:
    parser.add_argument(
        "database", metavar="DB", help="its records must have one shape, but for a detector's with no OUT"
    )
    parser.add_argument("output", metavar="OUT", nargs="?", help="the file to write, for a layer's mean_file")
    parser.flag("backend", "lmdb|leveldb", "the database's format (default: detected)", **BACKEND)


def run(flags: Namespace) -> None:
    compute_image_mean(flags.database, flags.output, flags.backend)
