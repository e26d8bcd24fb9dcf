"""Make a database from MNIST's or Fashion-MNIST's IDX files, gzipped or not.

example:
  caffelite convert_mnist_data train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz train_lmdb
"""

from argparse import Namespace

from caffelite.cli.converting import add_backend_flag, report
from caffelite.cli.flags import Parser
from caffelite.datasets import convert_mnist_data


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="the IDX file of images")
    parser.add_argument("labels", metavar="LABELS", help="the IDX file of labels")
    parser.add_argument("database", metavar="DB", help="the database to make")
    add_backend_flag(parser)


def run(flags: Namespace) -> None:
    report(convert_mnist_data(flags.images, flags.labels, flags.database, flags.backend))
