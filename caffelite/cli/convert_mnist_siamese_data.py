"""Make a database of random pairs of MNIST's images, for a siamese net.

A record has a channel for each image. Its label is 1 if they are of one class, and otherwise 0.

example:
  caffelite convert_mnist_siamese_data train-images-idx3-ubyte train-labels-idx1-ubyte train_leveldb
"""

from argparse import Namespace

from caffelite.cli.converting import BACKEND, report
from caffelite.cli.flags import Parser
from caffelite.datasets import convert_mnist_siamese_data


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="the IDX file of images")
    parser.add_argument("labels", metavar="LABELS", help="the IDX file of labels")
    parser.add_argument("database", metavar="DB", help="the database to make")
    parser.flag("backend", "lmdb|leveldb", "the format to write", default="leveldb", **BACKEND)
    parser.flag("seed", "N", "decides the pairs (default: 0)", type=int, default=0)


def run(flags: Namespace) -> None:
    report(convert_mnist_siamese_data(flags.images, flags.labels, flags.database, flags.backend, flags.seed))
